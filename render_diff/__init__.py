"""`make render-diff`: what a change to the compiler does to the kernels that it renders. See docs/architecture.md."""

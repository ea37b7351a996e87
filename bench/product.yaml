# One of MiniLM's GEMMs, which a software Vulkan device finishes in seconds.
model: product.onnxtxt

# One of MiniLM's products, which a software Vulkan device finishes in seconds.
model: product.onnxtxt

"""All that touches the CUDA driver, CUPTI or a cubin."""

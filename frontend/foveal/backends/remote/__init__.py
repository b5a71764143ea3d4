"""Run requests on workers of vLLM, SGLang and TensorRT-LLM, over gRPC."""

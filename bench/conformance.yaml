# The node cases that are refused: by target, regular expressions, each with the reason. This list only shrinks.
every target:
  test_(dequantizepacked|image_decoder|melweightmatrix|tfidfvectorizer).*: The operator is not implemented.
vulkan:
  test_.*(float64|double).*: &float64 It takes exp, log, pow, erf or cos in float64, which SPIR-V lacks.
  test_(logcumsumexp|reduce_log_sum_exp|(logsoftmax|sce)_tied_maxima|attention_local_window_gqa_rank4_mask).*: *float64
  test_(mish|selu|softplus).*_expanded_ver29|test_pow_types_int.._float32|test_stft: *float64

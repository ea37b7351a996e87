# The node cases that do not pass: by target and status, regular expressions, each with the reason. This list only shrinks.
every target:
  refused:
    test_(dequantizepacked|image_decoder|melweightmatrix|tfidfvectorizer).*: The operator is not implemented.
  wrong:
    test_logsoftmax_small_log_probability_.*_expanded.*: >
      The function body takes log(1 + tiny), which is 0 in the case's type; the expected values come from another formula.
    test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True: >
      The expected values count taps that hang over the padding. ONNX's other cases and ONNX Runtime do not.
    test_dft_inverse(_opset19)?: The expected values hold rounding noise of 2e-7 where the result is 0, and 1e-7 is allowed.
    test_attention_4d_causal_fp16(_expanded)?: >
      The expected values are rounded to float16 after each step, and the tolerance is less than two float16 steps.
cuda:
  wrong:
    test_attention_4d_gqa_with_past_and_present_fp16(_expanded)?: >
      The expected values are rounded to float16 after each step, and the tolerance is less than two float16 steps.
vulkan:
  refused:
    test_.*(float64|double).*: &float64 It takes exp, log, pow, erf or cos in float64, which SPIR-V lacks.
    test_(logcumsumexp|reduce_log_sum_exp|(logsoftmax|sce)_tied_maxima|attention_local_window_gqa_rank4_mask).*: *float64
    test_(mish|selu|softplus).*_expanded_ver29|test_pow_types_int.._float32|test_stft: *float64

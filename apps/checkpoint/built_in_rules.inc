// SPDX-License-Identifier: MIT
// clang-format off
R"json({
  "units": {
    "heads": {
      "count": ["num_attention_heads_per_layer", "n_head", "num_attention_heads", "num_heads", "n_heads", "attention_heads"],
      "size": ["head_dim", "v_head_dim", "global_head_dim", "swa_head_dim", "kv_channels", "attention_head_dim"],
      "total": ["hidden_size", "n_embd", "embed_dim", "d_model"]
    },
    "key_heads": {},
    "value_heads": {"count": ["num_key_value_heads"]},
    "width": {
      "multiple_of": ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "n_inner",
        "shared_intermediate_size", "shared_experts_intermediate_size", "moe_shared_expert_intermediate_size",
        "intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size", "ffn_hidden_size",
        "expert_ffn_hidden_size", "ffn_dim", "share_expert_dim", "mlp_hidden_size", "mlp_only_intermediate_size", "out_hidden_size"]
    },
    "any_width": {},
    "quarters": {"count": [4]},
    "vocabulary": {"alone": true},
    "indices": {"alone": true}
  },

  "rules": [
    // Embeddings and the output layer.
    {"match": ["embed_tokens.*", "llm.embed"], "model_type": ["inkling_text", "inkling2_text", "inkling2_loop_text"], "whole": true},
    {"match": ["lm_head", "llm.unembed"], "model_type": ["inkling_text", "inkling2_text", "inkling2_loop_text"], "dim": 1, "by": "indices"},
    {"match": ["lm_head.logit_scale", "lm_head", "embed_tokens", "wte", "embed_in", "embed_out", "word_embeddings",
      "backbone.embeddings"], "dim": 0, "by": "vocabulary"},
    {"match": "head", "model_type": "deepseek_v4", "dim": 0, "by": "vocabulary"},

    // Layers whose outputs Transformers gathers at once, so that they are cut by themselves.
    {"match": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz", "linear_attn.in_proj_z", "linear_attn.in_proj_a",
      "linear_attn.in_proj_b", "linear_attn.in_proj_ba", "linear_attn.out_proj", "indexer.index_qk_proj",
      "mlp.router_gate", "mlp.down_embed", "mlp.up_embed"], "dim": 0, "by": "indices"},
    {"match": ["input_mix_weight_down", "ple_embedding.ngram_embedding"], "dim": 1, "by": "indices"},

    // Linear attention, and what chooses the tokens to attend to.
    {"match": ["linear_attn.*", "indexer.*"], "whole": true},
    {"match": "self_attn.*", "beside": "self_attn.A_log|self_attn.b_proj", "whole": true},
    {"match": "attention.*", "beside": "attention.A_log", "whole": true},

    // Segment Anything's attention.
    {"match": "attn.*", "beside": "attn.rel_pos_h", "whole": true},

    // GPT-2 stores its matrices as (in, out).
    {"match": "attn.c_attn", "dim": 1, "axes": "io", "by": ["heads", "heads", "heads"]},
    {"match": "attn.c_proj", "beside": "attn.c_attn", "dim": 0, "axes": "io", "by": "heads"},
    {"match": "mlp.c_fc", "beside": "attn.c_attn", "dim": 1, "axes": "io", "by": "width"},
    {"match": "mlp.c_proj", "beside": "attn.c_attn", "dim": 0, "axes": "io", "by": "width"},
    {"match": ["attn.bias", "attn.masked_bias", "attention.bias", "attention.masked_bias", "attn.causal_mask"], "whole": true},

    // Fused queries, keys and values. CodeGen's are fused within each quarter of the heads, and GPT-NeoX's within each head.
    {"match": "qkv_proj", "model_type": "codegen", "dim": 0, "by": "quarters"},
    {"match": "out_proj", "model_type": "codegen", "dim": 1, "by": "quarters"},
    {"match": "query_key_value", "model_type": ["gpt_neox", "bloom", "persimmon"], "dim": 0, "by": "heads"},
    {"match": "query_key_value", "model_type": ["param2moe", "sarvam_moe", "bailing_moe"], "dim": 0, "by": ["heads", "key_heads", "value_heads"]},
    {"match": "dense", "beside": "query_key_value", "dim": 1, "by": "heads"},
    {"match": "qkv_proj", "beside": "o_proj", "dim": 0, "by": ["heads", "key_heads", "value_heads"]},
    {"match": "gqkv_proj", "beside": "o_proj", "dim": 0, "by": ["heads", "heads", "heads", "heads"]},
    {"match": "attn.qkv", "beside": "attn.proj", "dim": 0, "by": ["heads", "heads", "heads"]},
    {"match": "attn.proj", "beside": "attn.qkv", "dim": 1, "by": "heads"},

    // Dense, grouped and latent attention.
    {"match": ["q_proj", "q_b_proj", "q_gate_proj", "kv_b_proj", "gate_proj", "g_proj", "linear_gate", "r_proj", "sinks", "gate_bias",
      "attention_sink_bias", "learnable_sink_param", "softmax_offset", "sqk", "s_gate"],
      "beside": "o_proj|out_proj|dense", "dim": 0, "by": "heads"},
    {"match": "k_proj", "beside": "o_proj|out_proj|dense", "dim": 0, "by": "key_heads"},
    {"match": "v_proj", "beside": "o_proj|out_proj|dense", "dim": 0, "by": "value_heads"},
    {"match": "o_proj", "beside": "q_proj|q_b_proj|q_gate_proj|qkv_proj|gqkv_proj", "dim": 1, "by": "heads"},
    {"match": ["out_proj", "dense"], "beside": "q_proj", "dim": 1, "by": "heads"},
    {"match": "q_norm", "dims": 2, "beside": "q_proj", "dim": 0, "by": "heads"},
    {"match": "k_norm", "dims": 2, "beside": "k_proj", "dim": 0, "by": "key_heads"},
    {"match": "k_sconv", "beside": "k_proj", "dim": 0, "axes": "o--", "by": "key_heads"},
    {"match": "v_sconv", "beside": "v_proj", "dim": 0, "axes": "o--", "by": "value_heads"},
    {"match": "self_attn.dt_proj", "dim": 1, "by": "key_heads"},
    {"match": ["q_a_proj", "kv_a_proj_with_mqa", "self_attn.A", "rel_logits_proj.proj", "rotary_emb.*"], "whole": true},
    {"match": ["q_norm", "k_norm", "v_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm",
      "q_a_layernorm", "kv_a_layernorm", "k_rope_only_layernorm", "lambda_q1", "lambda_q2", "lambda_k1", "lambda_k2",
      "k_scale", "v_scale", "kv_scale", "self_attn_layer_norm", "final_layer_norm"], "dims": 1, "whole": true},

    // Stacked experts. In GPT-OSS, gates and their partners take turns.
    {"match": "experts.gate_up_proj", "beside": "experts.gate_up_proj_bias", "dim": 2, "axes": "eio", "by": "width", "size": 2},
    {"match": "experts.down_proj", "beside": "experts.gate_up_proj_bias", "dim": 1, "axes": "eio", "by": "width"},
    {"match": ["experts.gate_up_proj", "experts.fc1"], "model_type": ["llama4", "llama4_text", "aria", "aria_text", "qwen3_vl_moe"],
      "dim": 2, "axes": "eio", "by": ["width", "width"]},
    {"match": ["experts.down_proj", "experts.fc2"], "model_type": ["llama4", "llama4_text", "aria", "aria_text", "qwen3_vl_moe"],
      "dim": 1, "axes": "eio", "by": "width"},
    {"match": ["experts.gate_up_proj", "block_sparse_moe.input_linear"], "dim": 1, "axes": "eoi", "by": ["width", "width"]},
    {"match": "experts.w13_weight", "dim": 1, "axes": "eoi", "by": "width", "size": 2},
    {"match": ["experts.gate_proj", "experts.up_proj"], "dim": 1, "axes": "eoi", "by": "width"},
    {"match": ["experts.down_proj", "experts.w2_weight", "block_sparse_moe.output_linear"], "dim": 2, "axes": "eoi", "by": "width"},
    {"match": ["shared_experts.gate_proj", "shared_experts.up_proj"], "dims": 3, "dim": 1, "axes": "-oi", "by": "width"},
    {"match": "shared_experts.down_proj", "dims": 3, "dim": 2, "axes": "-oi", "by": "width"},
    {"match": "block_sparse_moe.router.*", "whole": true},

    // MLPs, and experts that are stored one by one. LFM2 computes its width from the config's.
    {"match": ["w1", "w3"], "model_type": "lfm2", "dim": 0, "by": "any_width"},
    {"match": "w2", "model_type": "lfm2", "dim": 1, "by": "any_width"},
    {"match": ["gate_proj", "up_proj", "linear_gate", "suv_gate", "suv_up", "mlp.c_fc", "c_fc_0", "c_fc_1", "fc_in",
      "dense_h_to_4h", "linear_fc1"], "dim": 0, "by": "width"},
    {"match": "mlp.fc1", "beside": "mlp.fc2", "dim": 0, "by": "width"},
    {"match": ["w1", "w3"], "beside": ["w1", "w2", "w3"], "dim": 0, "by": "width"},
    {"match": ["gate_up_proj", "shared_mlp.input_linear"], "dim": 0, "by": ["width", "width"]},
    {"match": ["down_proj", "shared_mlp.output_linear", "mlp.c_proj", "fc_out", "dense_4h_to_h", "linear_fc2"], "dim": 1, "by": "width"},
    {"match": "mlp.fc2", "beside": "mlp.fc1", "dim": 1, "by": "width"},
    {"match": "w2", "beside": ["w1", "w3"], "dim": 1, "by": "width"},
    {"match": ["act_fn.alpha_n", "act_fn.alpha_p", "act_fn.beta", "act_fn.eps"], "whole": true}
  ],

  "towers": [
    {"match": ["multi_modal_projector", "mm_projector", "projector", "connector", "merger", "deepstack_merger_list", "vision_adapter",
      "audio_tower", "audio_model", "audio_embed"]},
    {"match": ["vision_tower", "vision_model", "vision_encoder", "visual", "img_processor", "image_tower", "video_tower"], "config": "vision_config"}
  ],

  "quantizations": ["fp8", "fbgemm_fp8", "compressed-tensors", "gptq", "awq", "mxfp4"],
  "endings": [
    {"match": [".weight", ".conv1d.weight", ""], "weight": true},
    {"match": [".bias", "_bias"], "axes": "o"},
    {"match": [".weight_scale_inv", "_scale_inv", ".weight_scale"], "scale": true,
      "block_o": ["quantization_config.weight_block_size.0"], "block_i": ["quantization_config.weight_block_size.1"]},
    {"match": [".input_scale", ".activation_scale", ".input_scale_ub", ".k_scale", ".v_scale"], "axes": "", "scale": true},
    {"match": ".qweight", "method": "gptq", "axes": "io", "weight": true, "packs": "i"},
    {"match": ".qweight", "method": "awq", "axes": "io", "weight": true, "packs": "o"},
    {"match": ".qzeros", "method": ["gptq", "awq"], "axes": "io", "packs": "o", "scale": true,
      "block_i": ["quantization_config.group_size"], "scattered_if": "quantization_config.desc_act"},
    {"match": ".scales", "method": ["gptq", "awq"], "axes": "io", "scale": true,
      "block_i": ["quantization_config.group_size"], "scattered_if": "quantization_config.desc_act"},
    {"match": ".g_idx", "method": "gptq", "axes": "i"},
    {"match": "_blocks", "axes": "oi-", "weight": true, "packs": "i", "packed": 32},
    {"match": "_scales", "axes": "oi", "scale": true, "block_i": [32]}
  ],

  "layers": ["layers", "h", "blocks"],
  "experts": ["experts"],
  "first_stage": ["embed_tokens", "wte", "wpe", "embed_in", "word_embeddings", "embeddings", "embed_positions"],
  "last_stage": ["lm_head", "embed_out", "model.norm", "language_model.norm", "ln_f", "norm_f", "final_layernorm",
    "gpt_neox.final_layer_norm", "mtp"]
})json"

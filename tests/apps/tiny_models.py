"""Tiny random models of every causal architecture for which Transformers has a tensor-parallel plan."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = [
    name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if getattr(CONFIG_MAPPING[name], "base_model_tp_plan", None)
]

# Each is given to the configs that have it. Few are equal, so that a cut along the wrong dimension shows.
SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": 88,
    "hidden_size n_embd": 64,
    "intermediate_size n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size": 48,
    "prefix_dense_intermediate_size block_ff_dim": 48,
    "moe_intermediate_size expert_ffn_hidden_size": 24,
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 40,
    "num_hidden_layers n_layer num_layers": 4,
    "num_attention_heads n_head swa_num_attention_heads": 8,
    "num_key_value_heads swa_num_key_value_heads": 4,
    "head_dim swa_head_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k num_experts_per_token": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "q_lora_rank swa_q_lora_rank": 20,
    "kv_lora_rank swa_kv_lora_rank": 12,
    "qk_nope_head_dim swa_qk_nope_head_dim": 6,
    "qk_rope_head_dim swa_qk_rope_head_dim rotary_dim": 4,
    "v_head_dim swa_v_head_dim": 10,
    "max_position_embeddings n_positions": 64,
    "pad_token_id bos_token_id eos_token_id": 0,
    "num_kv_shared_layers": 0,
    "n_shared_experts indexer_kv_heads": 1,
    "num_blocks linear_num_key_heads o_groups": 2,
    "linear_num_value_heads linear_num_heads index_n_heads indexer_n_heads indexer_compress_ratio": 4,
    "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim indexer_budget": 16,
    "o_lora_rank hc_lowrank hidden_size_per_layer_input mamba_d_state ssm_state_size global_head_dim": 16,
    "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels": 64,
    "shared_experts_intermediate_size": 24,
    "image_size crop_size": 28,
}
ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
NEEDS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots3_note_text": {
        "head_dim": 10,
        "per_layer_config": {layer: {"num_attention_heads": 4, "num_key_value_heads": 4} for layer in (2, 3)},
    },
}


def sizes_for(kind):
    default = kind().to_dict()
    sizes = {key: size for keys, size in SIZES.items() for key in keys.split() if key in default}
    if default.get("kv_lora_rank"):
        sizes = {key: size for key, size in sizes.items() if key not in ("head_dim", "swa_head_dim")}
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return sizes | {key: sizes_for(type(getattr(kind(), key))) for key in kind.sub_configs if default.get(key)}


def tiny_config(name, **changes):
    return CONFIG_MAPPING[name](**sizes_for(CONFIG_MAPPING[name]) | NEEDS.get(name, {}) | changes)


def tiny_model(name, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(name, **changes))

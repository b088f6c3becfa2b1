"""The settings that each model's config.json has on the model hub.

Keys such as `transformers_version` are left out. A test may make a model narrower, so that it is
quick, and never adds a key.
"""

import torch

DESCRIPT_44KHZ = {
    "architectures": ["DacModel"],
    "codebook_dim": 8,
    "codebook_loss_weight": 1.0,
    "codebook_size": 1024,
    "commitment_loss_weight": 0.25,
    "decoder_hidden_size": 1536,
    "downsampling_ratios": [2, 4, 8, 8],
    "encoder_hidden_size": 64,
    "hidden_size": 1024,
    "hop_length": 512,
    "model_type": "dac",
    "n_codebooks": 9,
    "quantizer_dropout": 0.0,
    "sampling_rate": 44100,
    "upsampling_ratios": [8, 8, 4, 2],
}
PARLER = {
    "architectures": ["DACModel"],
    "codebook_size": 1024,
    "latent_dim": 1024,
    "model_bitrate": 8,
    "model_type": "dac",
    "num_codebooks": 9,
}
STABLE_AUDIO_OPEN_VAE = {
    "_class_name": "AutoencoderOobleck",
    "audio_channels": 2,
    "channel_multiples": [1, 2, 4, 8, 16],
    "decoder_channels": 128,
    "decoder_input_channels": 64,
    "downsampling_ratios": [2, 4, 4, 8, 8],
    "encoder_hidden_size": 128,
    "sampling_rate": 44100,
}
ACE_STEP_VAE = STABLE_AUDIO_OPEN_VAE | {
    "_diffusers_version": "0.34.0",
    "downsampling_ratios": [2, 4, 4, 6, 10],
    "sampling_rate": 48000,
}
# The keys that hvdac reads of stable-audio-tools' model_config.json, for its VAE 2.0.
STABLE_AUDIO_TOOLS_VAE = {
    "model_type": "autoencoder",
    "sample_rate": 44100,
    "model": {"decoder": {"type": "oobleck", "config": {"use_snake": True, "final_tanh": False}}},
}


def _other_hub_settings(kind):
    """Returns the settings of a narrow model of one of transformers' later codecs."""
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    layers |= {"num_attention_heads": 2}
    heads = layers | {"num_key_value_heads": 2, "head_dim": 8}
    if kind in ("xcodec", "higgs_audio_v2_tokenizer"):
        strides = [8, 5, 4, 2] + [3] * (kind != "xcodec")
        acoustic = {"model_type": "dac", "encoder_hidden_size": 2, "decoder_hidden_size": 64}
        acoustic |= {"hidden_size": 8, "downsampling_ratios": strides, "upsampling_ratios": strides}
        semantic = layers | {"model_type": "hubert", "conv_dim": [4] * 7, "mask_time_prob": 0.0}
        parts = {"acoustic_model_config": acoustic, "semantic_model_config": semantic}
        return parts | {"codebook_size": 64, "target_bandwidths": [0.5, 1]}
    if kind in ("xcodec2", "neucodec"):
        semantic = layers | {"model_type": "wav2vec2-bert"}
        sizes = {"hidden_size": 32, "head_dim": 16, "encoder_hidden_size": 2}
        return heads | sizes | {"quantization_dim": 48, "semantic_model_config": semantic}
    if kind == "liquid_codec":
        half = heads | {"quantization_dim": 8, "num_codebooks": 3, "num_hidden_layers": 4}
        encoder = half | {"subsampling_conv_channels": 4}
        return {"encoder_config": encoder, "decoder_config": half, "num_codebooks": 3}
    if kind == "wavtokenizer":
        sizes = {"num_filters": 2, "hidden_size": 8, "codebook_dim": 8, "decoder_num_layers": 1}
        return sizes | {"decoder_hidden_size": 32, "decoder_intermediate_size": 8}
    if kind == "pocket_tts_audio_tokenizer":
        return heads | {"num_filters": 2, "upsample_groups": 16, "latent_dim": 4}
    return {"hidden_size": 4, "num_filters": 2, "depths": [1] * 7, "initializer_range": 0.2}


def small_hub_codec(kind):
    """Returns a narrow codec of transformers, whose other settings are those of the published
    model, since transformers has them as its defaults.
    """
    import transformers

    torch.manual_seed(0)
    if kind == "mimi":
        sizes = {
            "hidden_size": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
        }
        sizes |= {"intermediate_size": 16, "num_hidden_layers": 2, "upsample_groups": 16}
        sizes |= {"vector_quantization_hidden_dimension": 8, "codebook_dim": 8, "num_quantizers": 3}
        sizes |= {"num_filters": 2, "sliding_window": 20, "layer_scale_initial_scale": 1.0}
        model = transformers.MimiModel(transformers.MimiConfig(**sizes))
    elif kind.startswith("encodec"):
        sizes = {"num_filters": 2, "hidden_size": 8, "target_bandwidths": [1.5, 3.0]}
        config = transformers.EncodecConfig(**sizes, use_causal_conv=kind == "encodec")
        model = transformers.EncodecModel(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **_other_hub_settings(kind))
        model = transformers.AutoModel.from_config(config)
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):  # or some would code all audio alike, and decode silence
                tensor.normal_(0, 0.1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("embed", "embed_sum")):
            tensor.normal_(0, 0.1)
        elif "weight" in name and ("lstm" in name or "proj" in name):
            tensor.normal_(0, 0.4)  # so that what it remembers matters
    model.save_pretrained(kind)
    return model.eval()


def small_teacher(kind, seconds):
    """Saves a narrow model. A Whisper's windows have so many seconds, and so need no padding."""
    import transformers

    torch.manual_seed(0)
    if kind == "whisper":
        sizes = {"d_model": 8, "encoder_layers": 2, "decoder_layers": 1}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
        sizes |= {"max_source_positions": 50 * seconds, "init_std": 0.2}
        extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 8, "conv_dim": [4] * 7, "initializer_range": 0.2}
        sizes |= {"do_stable_layer_norm": kind == "wavlm"}
        extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "hubert")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(kind), extractor.save_pretrained(kind)
    return model.eval().encoder if kind == "whisper" else model.eval(), extractor

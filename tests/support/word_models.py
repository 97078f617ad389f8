"""Tiny zero-shot detectors with random weights, one of each family that transformers has."""

import string

import torch
import transformers as hf

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP_LETTERS = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
SWIN = {"embed_dim": 8, "depths": [1, 1, 1], "num_heads": [1, 1, 1], "window_size": 2, "out_indices": [2, 3]}


def letters_for_clip(length):
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=length)


def owl(name):
    text = SMALL | CLIP_LETTERS | {"max_position_embeddings": 32}
    vision = SMALL | {"image_size": 64, "patch_size": 16}
    config = getattr(hf, f"{name}Config")(text_config=text, vision_config=vision, projection_dim=16)
    model = getattr(hf, f"{name}ForObjectDetection")(config)
    for parameter in (*model.box_head.parameters(), *model.class_head.parameters()):
        torch.nn.init.normal_(parameter, std=0.15)  # transformers' own would make every box empty or vast
    images = getattr(hf, f"{name}ImageProcessor")(size={"height": 64, "width": 64})
    return model, getattr(hf, f"{name}Processor")(images, letters_for_clip(32))


def grounding_dino():
    tokens = [f"[unused{number}]" for number in range(1030)]
    # The model knows BERT's numbers for these.
    tokens[0], tokens[100:104], tokens[1012] = "[PAD]", ["[UNK]", "[CLS]", "[SEP]", "[MASK]"], "."
    tokens += ["red", "disc", "block"]
    tokenizer = hf.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(**SWIN),
        text_config=SMALL | {"model_type": "bert", "vocab_size": len(tokens)},
        d_model=32,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_queries=8,
        num_feature_levels=2,
        max_text_len=16,
        **sizes,
    )
    model = hf.GroundingDinoForObjectDetection(config)
    torch.nn.init.constant_(model.model.decoder.layer_norm.weight, 0.1)  # or every score would be 0 or 1
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 48, "longest_edge": 64})
    return model, hf.GroundingDinoProcessor(images, tokenizer)


def omdet_turbo():
    config = hf.OmDetTurboConfig(
        text_config=SMALL | {"model_type": "clip_text_model", "hidden_size": 32} | CLIP_LETTERS,
        backbone_config=hf.SwinConfig(**SWIN),
        image_size=64,
        encoder_in_channels=[16, 32],
        apply_layernorm_after_vision_backbone=False,
        vision_features_channels=[16, 16],
        encoder_projection_indices=[1],
        num_feature_levels=2,
        num_queries=8,
        decoder_num_layers=1,
        **dict.fromkeys(["d_model", "encoder_hidden_dim", "decoder_hidden_dim"], 16),
        **dict.fromkeys(["text_projection_in_dim", "text_projection_out_dim", "class_embed_dim"], 32),
        **dict.fromkeys(
            ["encoder_dim_feedforward", "decoder_dim_feedforward", "task_encoder_hidden_dim"], 16
        ),
    )
    images = hf.DetrImageProcessor(size={"height": 64, "width": 64}, do_pad=False)
    return hf.OmDetTurboForObjectDetection(config), hf.OmDetTurboProcessor(images, letters_for_clip(77))


FAMILIES = {
    "owlvit": lambda: owl("OwlViT"),
    "owlv2": lambda: owl("Owlv2"),
    "grounding-dino": grounding_dino,
    "omdet-turbo": omdet_turbo,
}


def write_word_model(folder, family="owlvit"):
    torch.manual_seed(0)
    for part in FAMILIES[family]():
        part.save_pretrained(folder)
    return folder

"""Networks for images, as small as their libraries allow. Each function gives a model and its batches."""

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.mobilenetv3 import InvertedResidualConfig

CLASSES = 16
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def images(size=32, keyword=None):
    def batch(rows):
        pixels = F.interpolate(torch.randn(rows, 3, 4, 4), size) + torch.randn(rows, 3, size, size)
        return {keyword: pixels} if keyword else (pixels,)

    return batch


def conv(inputs, outputs, kernel=3, stride=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation(inplace=True))


def resnet():
    sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "num_classes": CLASSES}
    return timm.models.ResNet(timm.models.resnet.Bottleneck, **sizes), images(64)


def mobilenet_v2():
    blocks = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 1]]
    return models.MobileNetV2(CLASSES, inverted_residual_setting=blocks), images()


def mobilenet_v3():
    blocks = [
        InvertedResidualConfig(16, 3, 16, 16, True, "RE", 2, 1, 1),
        InvertedResidualConfig(16, 5, 48, 24, True, "HS", 2, 1, 1),
        InvertedResidualConfig(24, 5, 64, 24, True, "HS", 1, 1, 1),
    ]
    return models.MobileNetV3(blocks, 64, CLASSES), images()


def efficientnet():
    """With TensorFlow's "same" padding, which depends on the size of the image."""
    blocks = [["ds_r1_k3_s1_e1_c16_se0.25"], ["ir_r2_k5_s2_e4_c24_se0.25"]]
    decoded = timm.models.efficientnet.decode_arch_def(blocks)
    return timm.models.EfficientNet(
        decoded, CLASSES, 64, pad_type="same", act_layer=nn.SiLU
    ), images()


def convnext():
    stages = [models.convnext.CNBlockConfig(16, 32, 1), models.convnext.CNBlockConfig(32, None, 2)]
    return models.ConvNeXt(stages, num_classes=CLASSES), images()


def convnext_v2():
    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32), "num_classes": CLASSES}
    return timm.create_model("convnextv2_tiny", **sizes), images(64)


def shufflenet_v2():
    return models.ShuffleNetV2([2, 2, 1], [16, 32, 32, 48, 64], CLASSES), images(64)


def densenet():
    return models.DenseNet(8, (2, 2), 16, 2, num_classes=CLASSES), images()


def regnet():
    stages = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25)
    return models.RegNet(stages, CLASSES, 16), images()


def nfnet():
    """Its convolutions standardize their weights."""
    sizes = {"stem_chs": 16, "group_size": 8, "bottle_ratio": 0.5, "num_features": 64}
    config = timm.models.nfnet.NfCfg(
        (1, 2), (32, 64), attn_layer="se", attn_kwargs={}, act_layer="silu", **sizes
    )
    return timm.models.NormFreeNet(config, CLASSES), images()


def swin():
    return models.SwinTransformer([4, 4], 16, [2, 1], [2, 4], [4, 4], num_classes=CLASSES), images()


def vit_timm():
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 4, "num_classes": CLASSES}
    return timm.models.VisionTransformer(32, 8, **sizes), images()


def vit_torchvision():
    return models.VisionTransformer(32, 8, 2, 4, 32, 64, num_classes=CLASSES), images()


def vit_transformers():
    config = hf.ViTConfig(**ENCODER, image_size=32, patch_size=8, num_labels=CLASSES)
    return hf.ViTForImageClassification(config), images(keyword="pixel_values")


def deeplab():
    layers = nn.ModuleDict({"a": conv(3, 16, stride=2), "b": conv(16, 32, stride=2)})
    backbone = models._utils.IntermediateLayerGetter(layers, {"a": "aux", "b": "out"})
    pyramid = segmentation.deeplabv3.ASPP(32, [2, 4], 16)
    head = nn.Sequential(pyramid, conv(16, 16), nn.Conv2d(16, 5, 1))
    return segmentation.DeepLabV3(backbone, head, segmentation.fcn.FCNHead(16, 5)), images()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([conv(3, 16), conv(16, 24), conv(24, 32)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(32, 24, 2, 2), nn.Upsample(scale_factor=2)])
        self.up = nn.ModuleList([conv(48, 24), conv(40, 16)])
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


def unet():
    return UNet(), images(16)


def pixel_shuffle():
    layers = conv(3, 16), nn.Conv2d(16, 32, 3, padding=1), nn.PixelShuffle(2), nn.PReLU(8)
    return nn.Sequential(*layers, nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2)), images(16)


def retinanet_detections():
    """With its post-processing, so the data decide how many rows its outputs have."""
    body = nn.Sequential(conv(3, 16, stride=2), conv(16, 16, stride=2), conv(16, 32, stride=2))
    backbone = detection.backbone_utils.BackboneWithFPN(body, {"1": "0", "2": "1"}, [16, 32], 16)
    anchors = detection.anchor_utils.AnchorGenerator(((8,), (16,), (32,)), ((0.5, 2.0),) * 3)
    model = detection.RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors, detections_per_img=8)
    return model, images()


class RetinaNetHeads(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x):
        return self.head(list(self.backbone(x).values()))


def retinanet():
    return RetinaNetHeads(retinanet_detections()[0]), images()


class Yolo(nn.Module):
    """A split block, pyramid pooling, and a head that decodes boxes in pixels beside scores."""

    def __init__(self):
        super().__init__()
        sizes = [(3, 16, 3, 2), (16, 32, 3, 2), (16, 16), (48, 32, 1), (32, 16, 3, 2), (48, 32, 1)]
        layers = [conv(*size, activation=nn.SiLU) for size in sizes]
        self.stem, self.split, self.inner, self.join, self.down, self.pooled = layers
        self.heads = nn.ModuleList([nn.Conv2d(64, 9, 1), nn.Conv2d(32, 9, 1)])

    def forward(self, x):
        left, right = self.split(self.stem(x)).chunk(2, 1)
        fine = self.join(torch.cat([left, right, right + self.inner(right)], 1))
        pools = [self.down(fine)]
        pools += [F.max_pool2d(pools[0], size, 1, size // 2) for size in (3, 5)]
        coarse = self.pooled(torch.cat(pools, 1))
        levels = torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], 1), coarse
        rows = []
        for head, level, stride in zip(self.heads, levels, (4, 8), strict=True):
            centre, size, scores = head(level).sigmoid().permute(0, 2, 3, 1).split([2, 2, 5], -1)
            cells = torch.meshgrid(*map(torch.arange, level.shape[2:]), indexing="ij")
            centre = (2 * centre + torch.stack(cells, -1)) * stride
            rows.append(torch.cat([centre, (2 * size) ** 2 * 8 * stride, scores], -1).flatten(1, 2))
        return torch.cat(rows, 1)


def yolo():
    return Yolo(), images()


def detr():
    backbone = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1])
    sizes = {"layers": 1, "ffn_dim": 64, "attention_heads": 4}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=6, num_labels=7, **sizes
    )
    return hf.DetrForObjectDetection(config), images(keyword="pixel_values")


def clip():
    text = {**ENCODER, "vocab_size": 48, "bos_token_id": 0, "eos_token_id": 47, "pad_token_id": 1}
    vision = {**ENCODER, "image_size": 32, "patch_size": 8}
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)

    def batch(rows):
        ids = F.pad(torch.randint(2, 47, (rows, 7)), (0, 1), value=47)
        return {"input_ids": ids, **images(keyword="pixel_values")(rows)}

    return hf.CLIPModel(config), batch

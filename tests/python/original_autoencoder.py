"""An autoencoder in the manner of the original Stable Diffusion and FLUX code, with their names.

It loops over nested module lists and keeps a list of hidden states, as they do.
"""

import torch
import torch.nn.functional as F
from torch import nn

WIDTHS = (8, 16, 32, 32)


def norm(channels):
    return nn.GroupNorm(4, channels, eps=1e-6)


def conv(channels, out):
    return nn.Conv2d(channels, out, 3, padding=1)


def swish(x):
    return x * torch.sigmoid(x)


class ResnetBlock(nn.Module):
    def __init__(self, channels, out):
        super().__init__()
        self.norm1, self.conv1 = norm(channels), conv(channels, out)
        self.norm2, self.conv2 = norm(out), conv(out, out)
        if channels != out:
            self.nin_shortcut = nn.Conv2d(channels, out, 1)

    def forward(self, x):
        h = self.conv2(swish(self.norm2(self.conv1(swish(self.norm1(x))))))
        return (self.nin_shortcut(x) if hasattr(self, "nin_shortcut") else x) + h


class AttnBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = norm(channels)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(channels, channels, 1) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        b, c, height, width = h.shape
        q, k, v = (layer(h).reshape(b, c, height * width) for layer in (self.q, self.k, self.v))
        weights = F.softmax(torch.bmm(q.permute(0, 2, 1), k) * int(c) ** -0.5, dim=2)
        h = torch.bmm(v, weights.permute(0, 2, 1))
        return x + self.proj_out(h.reshape(b, c, height, width))


class Downsample(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, x):
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = conv(channels, channels)

    def forward(self, x):
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


def middle(channels):
    mid = nn.Module()
    mid.block_1, mid.attn_1 = ResnetBlock(channels, channels), AttnBlock(channels)
    mid.block_2 = ResnetBlock(channels, channels)
    return mid


def level_of(channels, out, blocks):
    level = nn.Module()
    level.block = nn.ModuleList(ResnetBlock(out if i else channels, out) for i in range(blocks))
    level.attn = nn.ModuleList()
    return level


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = conv(3, WIDTHS[0])
        self.down = nn.ModuleList()
        for i, width in enumerate(WIDTHS):
            self.down.append(level_of(WIDTHS[max(i - 1, 0)], width, 2))
            if i != len(WIDTHS) - 1:
                self.down[i].downsample = Downsample(width)
        self.mid = middle(WIDTHS[-1])
        self.norm_out, self.conv_out = norm(WIDTHS[-1]), conv(WIDTHS[-1], 8)

    def forward(self, x):
        hs = [self.conv_in(x)]
        for i_level in range(len(self.down)):
            for i_block in range(2):
                h = self.down[i_level].block[i_block](hs[-1])
                if len(self.down[i_level].attn) > 0:
                    h = self.down[i_level].attn[i_block](h)
                hs.append(h)
            if i_level != len(self.down) - 1:
                hs.append(self.down[i_level].downsample(hs[-1]))
        h = self.mid.block_2(self.mid.attn_1(self.mid.block_1(hs[-1])))
        return self.conv_out(swish(self.norm_out(h)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        channels = WIDTHS[-1]
        self.conv_in, self.mid = conv(4, channels), middle(channels)
        self.up = nn.ModuleList()
        for i in reversed(range(len(WIDTHS))):
            self.up.insert(0, level_of(channels, WIDTHS[i], 3))
            channels = WIDTHS[i]
            if i != 0:
                self.up[0].upsample = Upsample(channels)
        self.norm_out, self.conv_out = norm(channels), conv(channels, 3)

    def forward(self, z):
        h = self.mid.block_2(self.mid.attn_1(self.mid.block_1(self.conv_in(z))))
        for i_level in reversed(range(len(self.up))):
            for i_block in range(3):
                h = self.up[i_level].block[i_block](h)
                if len(self.up[i_level].attn) > 0:
                    h = self.up[i_level].attn[i_block](h)
            if i_level != 0:
                h = self.up[i_level].upsample(h)
        return self.conv_out(swish(self.norm_out(h)))


class OriginalAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.quant_conv, self.post_quant_conv = nn.Conv2d(8, 8, 1), nn.Conv2d(4, 4, 1)

    def encode(self, x):
        return self.quant_conv(self.encoder(x))

    def decode(self, z):
        return self.decoder(self.post_quant_conv(z))

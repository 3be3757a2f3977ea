"""The peers: GPT-2's architecture and an encoder-decoder in idiomatic PyTorch, with fused attention and fused AdamW."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool, gelu: str) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.query_key_value = nn.Linear(width, 3 * width, bias=bias)
        self.attention_output = nn.Linear(width, width, bias=bias)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width, bias=bias),
            nn.Linear(width, 4 * width, bias=bias),
            nn.GELU(approximate=gelu),
            nn.Linear(4 * width, width, bias=bias),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        heads = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_output(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class TorchGPT(nn.Module):
    """Called with inputs and targets, it returns the mean loss."""

    def __init__(
        self, layers: int, heads: int, width: int, vocab: int, length: int, bias: bool = True, gelu: str = "tanh"
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, heads, bias, gelu) for _ in range(layers)))
        self.final_norm = nn.LayerNorm(width, bias=bias)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                residual = name.endswith(("attention_output.weight", "feed_forward.3.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers) if residual else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(self.tokens(inputs) + self.positions.weight[: inputs.shape[1]])
        logits = functional.linear(self.final_norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class TorchEncoderDecoder(nn.Module):
    """`nn.Transformer` with one tied vocabulary and learned positions. It returns the mean loss."""

    def __init__(self, layers: int, heads: int, width: int, vocab: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(2, length, width))
        with warnings.catch_warnings(action="ignore"):  # about nested tensors, which training does not use
            self.body = nn.Transformer(width, heads, layers, layers, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(
        self, source: torch.Tensor, source_mask: torch.Tensor, inputs: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.body(
            self.tokens(source) + self.positions[0],
            self.tokens(inputs) + self.positions[1],
            tgt_mask=self.causal,
            tgt_is_causal=True,
            src_key_padding_mask=~source_mask,
            memory_key_padding_mask=~source_mask,
        )
        return functional.cross_entropy(functional.linear(hidden, self.tokens.weight).flatten(0, 1), targets.flatten())


def adamw(model: nn.Module, rate: float, beta2: float) -> torch.optim.AdamW:
    """Weight decay of 0.1 on matrices and tables only."""
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim == 2) == decayed], "weight_decay": 0.1 * decayed}
        for decayed in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=rate, betas=(0.9, beta2), fused=True)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    """One step, with the gradient clipped to a norm of 1."""
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

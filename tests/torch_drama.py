"""Drama 3 in PyTorch, written from a description of the model and apart from the C code.

It takes a whole run of frames at once, with no cache. The backbone is transformers'. `without`
names a step to leave out, so that a test can show that the step matters to its data.
"""

import math

import torch
from checkpoints import read_json
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM


class Drama:
    def __init__(self, directory, backbone):
        """`backbone` has the directory's language model as floats, under transformers' names."""
        config = read_json(directory / "drama.json")["config"]
        self.sizes = config["audio_decoder_config"]
        self.first = config["semantic_start_token_id"]
        self.head = load_file(directory / "globals.safetensors")["lm_head_cand"].float()
        self.stored = load_file(directory / "tower.safetensors")
        self.backbone = AutoModelForCausalLM.from_pretrained(
            backbone,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).model

    def weight(self, name):
        if name in self.stored:
            return self.stored[name].float()
        codes = self.stored[f"{name}.q8"]
        scales = self.stored[f"{name}.s"].float().repeat_interleave(128, 1)
        return codes * scales[:, : codes.shape[1]]

    def norm(self, x, name):
        return x * self.weight(name) / (x.square().mean(-1, True) + self.sizes["norm_eps"]).sqrt()

    def rotate(self, x, without):
        """Takes [heads, positions, head_dim]."""
        turned = int(x.shape[-1] * self.sizes["rotary_percent"])
        rates = self.sizes["rope_base"] ** (-torch.arange(0, turned, 2) / turned)
        angles = torch.arange(x.shape[1])[:, None] * rates
        a, b = slice(0, turned, 2), slice(1, turned, 2)
        if without == "adjacent pairs":
            a, b = slice(0, turned // 2), slice(turned // 2, turned)
        pairs = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles)
        x = x.clone()
        x[..., a], x[..., b] = pairs.real, pairs.imag
        return x

    def layer(self, t, e, h, visible, without):
        def project(x, name):
            return x @ self.weight(f"t{t}.{name}").T

        def norm(x, name):
            return x if name == without else self.norm(x, f"t{t}.{name}")

        d = self.sizes["head_dim"]
        queries, keys = self.sizes["n_head"] * d, self.sizes["n_local_heads"] * d
        x = project(torch.cat([norm(e, "enorm"), norm(h, "hnorm")], -1), "eh_proj")
        q, gates, k, v = project(norm(x, "input_norm"), "qkv").split([queries] * 2 + [keys] * 2, -1)
        q, k, v = (each.unflatten(-1, (-1, d)).transpose(0, 1) for each in (q, k, v))
        q, k = self.rotate(norm(q, "q_norm"), without), self.rotate(norm(k, "k_norm"), without)
        mixed = scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = x + project(mixed.transpose(0, 1).flatten(1) * gates.sigmoid(), "o")
        g, u = project(norm(x, "post_norm"), "gate_up").chunk(2, -1)
        return norm(x + project(silu(g) * u, "down"), "final_norm")

    @torch.no_grad()
    def logits(self, frames, prompt_length, without=None):
        """`frames` has a token and its codes in each row. For each row after the prompt, this gives
        the logits that its token was drawn from, and then those of each code but the first."""
        size, books = self.sizes["vocab_size"], self.sizes["num_codebooks"]
        shared, heard = self.sizes["shared_enrichment_layers"], self.sizes["vq_backbone_codebooks"]
        frames = torch.tensor(frames)
        tokens, codes = frames[:, 0], frames[:, 1:]
        semantic = ((tokens >= self.first) & (tokens < self.first + size))[:, None]
        added = self.weight("codebook_emb").view(books, size, -1)[torch.arange(books), codes]

        x = self.backbone.embed_tokens(tokens)
        if without != "the backbone's added embeddings":
            x = torch.where(
                semantic, (x + added[:, 1 : heard + 1].sum(1)) / math.sqrt(1 + heard), x
            )
        h = self.backbone(inputs_embeds=x[None, :-1]).last_hidden_state[0]

        visible = torch.ones(len(h), len(h), dtype=torch.bool).tril()
        if without == "the prompt in the caches":
            visible[prompt_length - 1 :, : prompt_length - 1] = False
        logits = [h @ self.head.T]
        for t in range(shared + books - 1):
            e = self.weight(f"t{t}.tok_emb")[codes[1:, max(0, t - shared)]]
            if without != "zeros for text":
                e = e * semantic[1:]
            if t == 0 and without != "the tower's added embeddings":
                e = e + added[:-1, heard + 1 :].sum(1) * semantic[:-1]
            h = self.layer(t, e, h, visible, without)
            if t >= shared:
                logits.append(h @ self.weight("heads").split(size)[t - shared].T)
        return torch.cat(logits, -1)[prompt_length - 1 :].numpy()


def uniforms(seed):
    """SplitMix64, as Vigna published it."""
    mask = 2**64 - 1
    while True:
        z = seed = seed + 0x9E3779B97F4A7C15 & mask
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & mask
        z = (z ^ z >> 27) * 0x94D049BB133111EB & mask
        yield ((z ^ z >> 31) >> 11) / 2**53


def sample(logits, uniform, without, temperature=1, top_k=30, top_p=0.9):
    scaled = torch.tensor(logits, dtype=torch.float64) / max(temperature, 1e-5)
    probabilities, rows = scaled.softmax(0).sort(descending=True, stable=True)
    kept = probabilities[: top_k or None]
    if without == "the softmax over all rows":
        kept = kept / kept.sum()
    reached = kept.cumsum(0) - (kept if without == "a row's own probability" else 0)
    kept = kept[: max(1, int((reached <= top_p).sum()))]
    return int(rows[torch.searchsorted(kept.cumsum(0) / kept.sum(), uniform, side="right")])


def draw_frames(logits, prompt, first, size, seed, without=None, **sampling):
    """The codes that a run draws from its logits. `prompt` has tokens, of which `size` are
    semantic, from `first` on."""
    random = uniforms(seed)
    tokens = [] if without == "the prompt in the redraw" else list(prompt)
    frames = []
    for row in logits:
        main, heads = row[: size + 1], row[size + 1 :].reshape(-1, size)
        code = sample(main, next(random), without, **sampling) - 1
        if code >= 0 and first + code in tokens[-16:] and without != "the redraw":
            code = sample(main, next(random), without, top_p=0.95) - 1
        tokens.append(first + code)
        frames.append([code, *(sample(head, next(random), without, **sampling) for head in heads)])
    return frames

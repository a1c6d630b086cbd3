"""Small PyTorch models whose exports lose something that training needs. Each comes with a batch."""


def model(torch, forward, **members):
    """Plain tensors among the `members` become buffers."""
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        is_buffer = type(member) is torch.Tensor
        module.register_buffer(name, member) if is_buffer else setattr(module, name, member)
    return module


def convolution(torch):
    nn = torch.nn
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, momentum=0.3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)
    return nn.Sequential(*layers), torch.randn(5, 2, 4, 4) + 1


def convolution_then_relu(torch):
    """Nothing can be folded here, but all the layers' ones and zeros are merged."""
    nn = torch.nn
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.BatchNorm2d(3), nn.Tanh(), nn.BatchNorm2d(3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 2)), torch.randn(5, 2, 4, 4)


def llama(torch):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, initializer_range=0.3, tie_word_embeddings=True, use_cache=False
    )
    inner = transformers.LlamaForCausalLM(config)
    return model(torch, lambda self, ids: self.inner(ids).logits, inner=inner), torch.randint(32, (4, 6))


def encoder(torch):
    """Its two layers are copies, with equal weights."""
    layer = torch.nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True)
    for parameter in layer.self_attn.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(4, 3, 4)


def decoder(torch):
    """Its positions are looked up at fixed indices, and its attention splits one weight and one bias."""

    def forward(self, x):
        return self.layer(x + self.places(torch.arange(3)), x.tanh()[:, :2])

    layer = torch.nn.TransformerDecoderLayer(4, 2, 6, dropout=0, batch_first=True)
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter) / 5
    return model(torch, forward, layer=layer, places=torch.nn.Embedding(5, 4)), torch.randn(4, 3, 4)


def cross_attention(torch):
    layer = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    torch.nn.init.normal_(layer.in_proj_bias)
    return model(torch, lambda self, x: self.layer(x, x.tanh(), x.sin())[0], layer=layer), torch.randn(4, 3, 4)


def recurrent(torch):
    return model(torch, lambda self, x: self.lstm(x)[0], lstm=torch.nn.LSTM(2, 3, batch_first=True)), torch.randn(
        4, 3, 2
    )


def tied(torch):
    """One layer is called twice, and another shares the embedding's table."""

    def forward(self, ids):
        return self.head(self.mix(self.mix(self.tokens(ids)).tanh()))

    nn = torch.nn
    module = model(torch, forward, tokens=nn.Embedding(7, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, 7))
    module.head.weight = module.tokens.weight
    return module, torch.randint(7, (4, 3))


def called_twice(torch):
    def forward(self, x):
        return self.norm(self.mix(self.norm(x).tanh()))

    return model(torch, forward, mix=torch.nn.Linear(4, 4), norm=torch.nn.BatchNorm1d(3)), torch.randn(5, 3, 4) + 1


def detaching(torch):
    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x * x.detach().tanh() + x)

    tokens, ids = torch.nn.Embedding(5, 4, padding_idx=1), torch.arange(12).reshape(4, 3) % 5
    return model(torch, forward, tokens=tokens, head=torch.nn.Linear(4, 2)), ids


def zero_bias(torch):
    layer = torch.nn.Linear(3, 2)
    torch.nn.init.zeros_(layer.bias)
    return layer, torch.randn(4, 3)


def scaled(torch):
    members = {"head": torch.nn.Linear(3, 2), "log_scale": torch.nn.Parameter(torch.randn(3))}
    return model(torch, lambda self, x: self.head(x * self.log_scale.exp()), **members), torch.randn(4, 3)


def gain(torch):
    members = {"head": torch.nn.Linear(3, 2), "gain": torch.nn.Parameter(torch.tensor(1.0))}
    return model(torch, lambda self, x: (self.head(x) * self.gain).tanh(), **members), torch.randn(4, 3)


def positions(torch):
    members = {"tokens": torch.nn.Linear(2, 4), "head": torch.nn.Linear(4, 2), "table": torch.randn(3, 4)}
    return model(torch, lambda self, x: self.head(self.tokens(x) + self.table), **members), torch.randn(4, 3, 2)


def averaging(torch):
    def forward(self, x):
        self.average.mul_(0.9).add_(x.mean(0) / 10)
        return self.head(x - self.average)

    return model(torch, forward, head=torch.nn.Linear(3, 2), average=torch.zeros(3)), torch.randn(4, 3)


def instance_norm(torch):
    return torch.nn.InstanceNorm1d(3, affine=True, track_running_stats=True), torch.randn(4, 3, 5)


def attention_dropout(torch):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3 * self.training)

    return model(torch, forward), torch.randn(2, 1, 4, 3)


def channel_dropout(torch):
    return torch.nn.Dropout2d(0.3), torch.randn(2, 4, 2, 2)

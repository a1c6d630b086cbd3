"""The fine-tuning example against `transformers`, with distilgpt2's real weights."""

import numpy as np
import pytest

import locograd as lg
from examples.finetune_gpt2 import fine_tune, pretrained

pytestmark = pytest.mark.peers

NAME = "distilbert/distilgpt2"
TEXT = (
    "The tide went out at dawn, and left the boats leaning in the mud. By noon the gulls had picked the harbour "
    "clean, and the fishermen sat on the wall to mend their nets. Nobody spoke of the storm that had kept them in "
    "for a week, or of the price of diesel."
)


@pytest.mark.large
@pytest.mark.timeout(600)
def test_logits_and_five_steps_on_two_locales():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = np.array(AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids[:52]).reshape(4, 13)
    theirs, tokens = AutoModelForCausalLM.from_pretrained(NAME).eval(), torch.tensor(rows)  # eval: no dropout
    logits, expected = theirs(tokens).logits.detach().numpy(), []
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=5e-5, fused=True)
    for _ in range(5):
        optimizer.zero_grad()
        loss = theirs(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    del theirs, optimizer, loss

    with lg.local_cluster(2):
        model = pretrained(NAME)
        actual = model(lg.tensor(rows, chunks={0: (3, 1)})).compute()
        losses = fine_tune(model, rows, steps=5, lr=5e-5, batch_size=4)
        del model  # or the cluster would try to bring it home
    print(f"logits differ by {np.abs(actual - logits).max():.1e}; losses {losses} and {expected}")
    np.testing.assert_allclose(actual, logits, rtol=0, atol=1e-3)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-2)
    assert losses[-1] < losses[0] - 1

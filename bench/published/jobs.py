"""The work that is timed. A job takes its model's sessions and inputs, and gives a list of arrays to compare.

A session here is a `runtimes.Session`, so both runtimes run the same code.
"""

import numpy as np

PROMPT, STEPS = 8, 32
CHUNK, OVERLAP = 512, 64


def one_call(model, inputs):
    return list(model(inputs).values())


def decode(model, inputs):
    """The logits of a prompt, and then of a token at a time.

    The tokens come from a text. Were they chosen from the logits, a near tie would give the runtimes different inputs.
    """
    tokens, found, start = inputs["input_ids"], [], 0
    caches = [name for name in model.shapes if name.startswith("past_key_values.")]
    feeds = inputs | {x: np.zeros((1, model.shapes[x][1], 0, model.shapes[x][3]), np.float32) for x in caches}
    for stop in range(PROMPT, PROMPT + STEPS):
        feeds["input_ids"], feeds["attention_mask"] = tokens[:, start:stop], np.ones((1, stop), np.int64)
        feeds["cache_position"] = np.arange(start, stop)
        feeds["position_ids"] = feeds["cache_position"][None]
        feeds["use_cache_branch"] = np.array([start > 0])
        outputs = model(feeds)
        feeds |= {name: outputs[name.replace("past_key_values", "present")] for name in caches}
        # The encoder's keys and values come from the first call alone. Later calls give placeholders.
        caches = [name for name in caches if ".encoder." not in name]
        found.append(outputs["logits"][0, -1])
        start = stop
    return found


def transcribe(encoder, decoder, inputs):
    return decode(decoder, inputs | {"encoder_hidden_states": encoder(inputs)["last_hidden_state"]})


def detect_speech(model, inputs):
    """Each chunk's probability of speech, with the state carried from call to call."""
    windows = np.lib.stride_tricks.sliding_window_view(inputs["audio"], OVERLAP + CHUNK)[::CHUNK]
    feeds, found = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}, []
    for window in windows:
        probability, feeds["state"] = model(feeds | {"input": window[None]}).values()
        found.append(probability)
    return found

"""Compare image encoders by a small Diffusion Policy's held-out loss on PushT's images, after the same updates.

    python scripts/check_pretrained.py pusht.zip

The ResNets have ResNet-18's first two stages. It needs the pretrained extra, and takes about 10 minutes on one core.
"""

import argparse
import time

from check_pixels import held_out_loss

RESNET = {"channels": [64, 128], "pretrained": "microsoft/resnet-18"}
ENCODERS = {
    "blind": {"drop": ["pixels"], "crop_fraction": 0.875},
    "scratch": {"channels": [64, 128]},
    "resnet": RESNET,
    "resnet-fast": RESNET | {"pretrained_lr_scale": 1},
    "resnet-frozen": RESNET | {"pretrained_lr_scale": 0},
    "dinov2-frozen": {"channels": None, "pretrained": "facebook/dinov2-small", "pretrained_lr_scale": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("demonstrations")
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.encoders:
        start, arguments = time.process_time(), {"drop": [], "batch_size": 16} | ENCODERS[name]
        loss = held_out_loss(options.demonstrations, steps=options.steps, seed=options.seed, **arguments)
        print(f"{name}: held-out loss {loss:.4f} in {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()

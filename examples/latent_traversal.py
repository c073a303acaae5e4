"""What a VAE's latent code means: move along one axis, and watch the predicted gap change.

On the paper's switching data every other gap is near 4 or near 10, and the code learns which.
"""

import numpy as np
import torch

import ppfkit

events = ppfkit.paper_dataset("switching", n_sequences=400)
model = ppfkit.PPFP(hidden=16, latent=4)
ppfkit.fit(events, model, epochs=25, device="cpu", progress=False)

history = ppfkit.read_events([[4.0]], start=0)  # the next gap is one of the ambiguous ones
with torch.no_grad():
    mean, log_std = model.prior(model.final_states(history))
    steps = torch.linspace(-3, 3, 7)
    codes = mean + log_std.exp() * steps[:, None] * torch.eye(4)[:, None]  # [axis, step, 4]
    medians = model.decode(codes).branches.icdf(0.5).numpy()
axis = np.ptp(medians, axis=1).argmax()
print(f"median gap from -3 to 3 std along axis {axis}:", medians[axis].round(1))

futures = ppfkit.sample_futures(model, history, n_futures=3, n_events=5)
print("three sampled trajectories:", [times.round(1).tolist() for times in futures.sequences()])
print("the most unusual sequences:", ppfkit.score(model, events[:50], samples=20).head(3))

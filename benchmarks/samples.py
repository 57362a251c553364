"""Times, summed up in a line."""

import statistics


def summary(label: str, samples_s: list[float]) -> str:
    cuts = statistics.quantiles([sample * 1000 for sample in samples_s], n=100, method="inclusive")
    return f"{label:<34} median {cuts[49]:7.1f} ms   p90 {cuts[89]:7.1f} ms   p99 {cuts[98]:7.1f} ms"

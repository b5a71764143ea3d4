"""Read `/metrics` with Prometheus's parser."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families


async def scrape(server):
    """Return each series' value, keyed by its name without the prefix and then its label values."""
    text = (await server.http.get("/metrics")).raise_for_status().text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        " ".join([sample.name.removeprefix("foveal_"), *sample.labels.values()]): sample.value
        for sample in samples
    }


def rise(before, after):
    return defaultdict(int, {name: value - before.get(name, 0) for name, value in after.items()})

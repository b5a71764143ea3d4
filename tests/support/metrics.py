"""`/metrics`, as Prometheus's own parser reads it."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families


async def scrape(server):
    """From a series' name without the prefix, followed by its labels' values, to its value."""
    text = (await server.http.get("/metrics")).raise_for_status().text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([own.name.removeprefix("foveal_"), *own.labels.values()]): own.value for own in samples}


def rise(before, after):
    return defaultdict(int, {name: value - before.get(name, 0) for name, value in after.items()})

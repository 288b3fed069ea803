"""Input generators. Each fills a directory that `Bench.get_input` caches."""

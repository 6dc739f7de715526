"""The knowledge graph's benchmarks, and a stand-in for FreshRSS."""

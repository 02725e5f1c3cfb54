"""Routing, buckets and the phases of a step, for every framework. Internal."""

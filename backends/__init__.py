"""Holds the built-in backends. It installs as `moe_dispatch_backends`, and is not a public interface."""

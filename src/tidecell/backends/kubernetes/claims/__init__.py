"""Dynamic resource allocation (DRA): devices that pods ask for by resource claims.

The core counts each device of a node as one of its resources, so it lends and calls back devices
as it does anything else. This package says what a pod's claims come to in those resources, and
once the core has placed the pod, allocates the very devices.
"""

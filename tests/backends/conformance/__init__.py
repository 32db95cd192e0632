"""The conformance suite, which compares any backend with `densenet_cli.reference`.

A backend's test module describes the backend in a `BackendSpec`, and subclasses the three suites:

    SPEC = BackendSpec(
        create_backend=CpuBackend,
        block_cases=sweep_boundaries(BlockCase(), width=[4, 16], k=[16]),
    )

    class TestBlocks(BlockConformance):
        spec = SPEC

The standard cases are tiny, so that an interpreted backend can run them too.
"""

from tests.session.fixtures import load, own_registry, tier  # noqa: F401

from tests.session.fixtures import load, tier  # noqa: F401

from tests.search.models import convnet, error_in_use, perceptron, samples  # noqa: F401

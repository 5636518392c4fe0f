# ruff: noqa
# mypy: ignore-errors
from jitcore.verify.input_search import InputSearch


class Search(InputSearch):
    def __init__(self, session, inputs, flow):
        super().__init__(session, flow, inputs)

    trials = InputSearch.cases

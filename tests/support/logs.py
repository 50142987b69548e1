"""A monitor's sink that keeps what it is given."""


class Log(dict):
    def __call__(self, step, metrics):
        assert all(type(value) is float for value in metrics.values())
        self[step] = metrics

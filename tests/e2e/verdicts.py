"""Asks a daemon for its verdict, and follows the checks that lead to it."""

from product import valid

NOW = "?max_age=0"


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def health(daemon, query=NOW):
    status, report = daemon.healthz(query)
    return status, codes(report)


def start_burn(client, burn="5m", gpu=0, **parameters):
    client.send("check", burn=burn, progress=True, **parameters)
    while True:
        progress = client.receive()["params"]
        if (progress["probe"], progress["gpu"]) == ("burn", gpu) and progress["fraction"] > 0:
            return


def result(client):
    while "id" not in (message := client.receive()):
        pass
    return valid(message["result"])

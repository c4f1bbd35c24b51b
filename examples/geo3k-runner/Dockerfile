# From the top of the repository:
#   docker build -t treadle-geo3k -f examples/geo3k-runner/Dockerfile .
FROM python:3.12-slim

COPY pyproject.toml constraints.txt README.md LICENSE /tmp/treadle/
COPY src /tmp/treadle/src
RUN python3 -m pip install --no-cache-dir -c /tmp/treadle/constraints.txt /tmp/treadle \
 && rm -r /tmp/treadle

USER 10001:10001
ENV HOME=/tmp
WORKDIR /tmp

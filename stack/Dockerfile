# The fleet without an app. From the top of the clone: docker build -f stack/Dockerfile .
# Any base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
# On this stage too, or pruning by the label would leave one of it behind for every version of the fleet.
LABEL enrich-fleet=image
USER root
COPY . /src
RUN python3 -m venv /opt/enrich \
 && export PIP_CONSTRAINT=/src/stack/constraints.txt PIP_BUILD_CONSTRAINT=/src/stack/constraints.txt \
 && /opt/enrich/bin/pip install --no-cache-dir /src \
 && cp /src/stack/constraints.txt /src/stack/image/*.py /opt/enrich/ \
 && chmod -R a+rX /opt/enrich

FROM ${BASE_IMAGE}
LABEL enrich-fleet=image
COPY --from=build /opt/enrich /opt/enrich
# All code belongs to root, so a handler can write only to /tmp.
ENV PATH=/opt/enrich/bin:$PATH HOME=/tmp USER=enrich PYTHONUNBUFFERED=1
USER 10001:10001
CMD ["enrich", "--help"]

# An app on top of the fleet's image. The context is a folder with the tasks file and a requirements.txt.
ARG FLEET_IMAGE=localhost/enrich-fleet
FROM ${FLEET_IMAGE}
USER root
WORKDIR /app
COPY requirements.txt .
# The constraints keep an app's needs from replacing a library that the fleet was tested with.
RUN pip install --no-cache-dir --constraint /opt/enrich/constraints.txt --requirement requirements.txt
COPY . .
RUN chmod -R a+rX /app
USER 10001:10001

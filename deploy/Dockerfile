# The image for the Helm chart. This file has never been built or run.
#
#   docker build -f deploy/Dockerfile -t towpath .
#   docker run -p 7411-7417:7411-7417 -v CREDENTIALS:/credentials:ro --stop-timeout 60 towpath \
#     serve --listen 0.0.0.0:7411 --http 0.0.0.0:7412 --data-port 7413 --advertise HOST
#
# HOST is the address that other machines reach this one by. Publish each port under its own number,
# since a node tells its peers the numbers that it listens on. The user 7411 must be able to read
# CREDENTIALS, and the stop timeout must cover the drain.

FROM debian:12-slim AS build
COPY . /src
RUN /src/scripts/run --version

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers libcaf-core0.17 \
      libcaf-io0.17 libcurl4 libfmt9 libprometheus-cpp-core1.0 libpugixml1v5 libsodium23 \
      libspdlog1.10 libssl3 liburing2 libxxhash0 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/build/release/bin/towpath /usr/local/bin/
ENV TOWPATH_CREDENTIALS=/credentials
USER 7411:7411
ENTRYPOINT ["towpath"]
CMD ["serve"]

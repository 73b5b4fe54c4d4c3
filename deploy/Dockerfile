# One image for every service, the shim and the CLI. Build it from the repository's root:
#   docker build --file deploy/Dockerfile --tag fairlead .
ARG BUILDER=rust:1.95-slim-bookworm
ARG BASE=debian:bookworm-slim

FROM ${BUILDER} AS build
ENV CARGO_PROFILE_RELEASE_STRIP=true
WORKDIR /src
COPY . .
RUN cargo install --locked --path cli --root /out

FROM ${BASE}
# iproute2 and nftables are for the host cloud, and curl for health checks. A new volume takes its folder's owner.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates curl iproute2 nftables \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 65532 -g 65532 /etc/fairlead/secrets
COPY --from=build /out/bin/ /usr/local/bin/
WORKDIR /usr/share/fairlead
COPY examples examples
USER 65532:65532
ENTRYPOINT ["fairlead"]

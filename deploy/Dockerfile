# From the repository's root: docker build -f deploy/Dockerfile -t quire .

ARG CUDA_VERSION=13.0.1

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build
WORKDIR /src
COPY . .
RUN ./dev bundle quire

# The program holds the CUDA runtime, and NVIDIA's container toolkit supplies the driver.
FROM ubuntu:24.04
COPY --from=build /src/bundle /opt/quire
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 50051
# Without a GPU it stops and says why. A later --backend overrides this one.
ENTRYPOINT ["/opt/quire/quire", "serve", "--backend=cuda", "--listen=0.0.0.0:50051", \
            "--token-file=/run/secrets/quire-tokens", "--log-format=json"]

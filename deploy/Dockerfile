# From the repository's root: docker build -f deploy/Dockerfile -t sandgate .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# Without the default features, the binary that holds provider keys has no local provider to run commands with.
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --profile dist --locked --package sandgate --no-default-features \
    && install -s target/dist/sandgate /sandgate \
    && mkdir /state

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /sandgate /usr/local/bin/sandgate
COPY --from=build --chown=65532:65532 /state /var/lib/sandgate
USER 65532:65532
ENV SANDGATE_CONFIG=/etc/sandgate/sandgate.toml
EXPOSE 8700 8701 8702 8703
ENTRYPOINT ["/usr/local/bin/sandgate"]
CMD ["serve"]

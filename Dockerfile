# Two static binaries and nothing else. They trust the cluster's CA from their service account.
FROM rust:1.95 AS build
WORKDIR /src
COPY . .
RUN make binaries

# release/pack.sh makes the same image, and reads ENV, USER and CMD from here.
FROM scratch
COPY --from=build /src/dist/spread-webhook /src/dist/spread-controller /bin/
ENV PATH=/bin
USER 65532:65532
CMD ["spread-webhook", "--help"]

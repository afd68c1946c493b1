# The whole lab, for a machine that is not Debian 12. It needs x86-64, but no privileges and no KVM.
# This file has not been built: no container engine was at hand. Its commands are those that CI runs on Debian 12.
#
#   docker build -t rdma-verbs-lab .
#   docker run --rm -v "$PWD:/src" -v rdma-verbs-target:/target rdma-verbs-lab scripts/demo
#
# The image holds the tools and the guest. The checkout is mounted, so a change needs no new image.
FROM docker.io/mambaorg/micromamba:2 AS micromamba

FROM docker.io/library/rust:1-bookworm
# For the other versions of rdma-core, and for Rust on aarch64.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
ENV LAB_CACHE=/var/cache/rdma-verbs-lab CARGO_TARGET_DIR=/target

COPY Cargo.toml /tmp/lab/
COPY scripts /tmp/lab/scripts
# The checkout has another owner, and some tests build an earlier commit of it.
RUN cd /tmp/lab && scripts/setup && scripts/lab true && scripts/lab --kernel 6.1 true && rm -r /tmp/lab && \
    git config --system safe.directory /src

WORKDIR /src
CMD ["scripts/test"]

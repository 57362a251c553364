# From the top of the repository: docker build -f deploy/Dockerfile -t lidc-agent:0.2.0 .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY lidc_agent /source/lidc_agent
COPY snakemake_executor_plugin_lidc /source/snakemake_executor_plugin_lidc
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /venv /venv
RUN install -d -o 65532 -g 65532 /state
ENV PATH=/venv/bin:$PATH LIDC_DIR=/state/lidc
USER 65532:65532
EXPOSE 6464
ENTRYPOINT ["lidc"]
CMD ["agent"]

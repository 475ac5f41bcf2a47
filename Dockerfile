# One image for the server and the node agent.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/tidecell \
    && /opt/tidecell/bin/pip install --no-cache-dir --constraint requirements-dev.txt '.[kubernetes,postgresql]'

FROM python:3.11-slim
COPY --from=build /opt/tidecell /opt/tidecell
RUN useradd --uid 10001 --create-home tidecell
ENV PATH=/opt/tidecell/bin:$PATH PYTHONUNBUFFERED=1
# By number, so that a kubelet can tell that it is not root.
USER 10001
ENTRYPOINT ["tidecell"]

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgl1 libglib2.0-0
WORKDIR /app
COPY . .
RUN pip install --no-cache-dir ".[tpu]"
ENTRYPOINT ["diffcanvas"]

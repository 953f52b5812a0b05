FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgl1 libglib2.0-0
# GKE and Vertex mount the driver here. Without it on the path, JAX sees no GPU.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=/usr/local/nvidia/bin:$PATH
# For NVIDIA's container runtime, which mounts it elsewhere.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /app
COPY . .
RUN pip install --no-cache-dir ".[cuda]"
ENTRYPOINT ["diffcanvas"]

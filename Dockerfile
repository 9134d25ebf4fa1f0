FROM python:3.13-slim
# The PostgreSQL programs serve `dds backup` and the private server, and the libraries serve
# SQL Server's driver.
RUN apt-get update \
 && apt-get install -y --no-install-recommends postgresql tini libltdl7 libgssapi-krb5-2 \
 && rm -rf /var/lib/apt/lists/*
COPY setup.py pyproject.toml constraints.txt README.md /src/
COPY dds_pipelines /src/dds_pipelines
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[celery,mariadb,mssql,s3,sftp]' \
 && useradd --create-home --uid 1000 dds \
 && install -d -o dds /project /project/config /project/var
USER dds
WORKDIR /project
ENV DDS_PROJECT=/project
EXPOSE 3000
ENTRYPOINT ["tini", "--"]
CMD ["dds", "up", "--host", "0.0.0.0"]

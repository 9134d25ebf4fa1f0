kind: files
description: Collected by the billing system
directory: billing
max_confidentiality: confidential

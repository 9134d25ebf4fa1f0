# yaml-language-server: $schema=../../schemas/targets.json
kind: files
description: Collected by the billing system
directory: billing
max_confidentiality: confidential

# Every setting is optional.
# base_url: https://dds.example.org     # for links in mail
# timezone: Europe/Vienna
# retention: {export_days: 14, delivery_days: 90, log_days: 90}
# mail:
#   host: smtp.example.org
#   username: dds
#   password: ${SMTP_PASSWORD}
#   sender: dds@example.org

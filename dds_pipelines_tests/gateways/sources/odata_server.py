"""Plays Business Central's API, with the habits that its documents and users describe."""

import re
from collections import defaultdict
from decimal import Decimal
from urllib.parse import quote

from dds_pipelines_tests.sources.http.web_server import Reply

KEPT_OPTIONS = ("$filter", "$select", "$expand")
METADATA = b"""<?xml version="1.0" encoding="utf-8"?>
<edmx:Edmx Version="4.0" xmlns:edmx="http://docs.oasis-open.org/odata/ns/edmx"><edmx:DataServices>
<Schema Namespace="Microsoft.NAV" Alias="NAV" xmlns="http://docs.oasis-open.org/odata/ns/edm">
  <EnumType Name="kind"><Member Name="Invoice"/></EnumType>
  <ComplexType Name="address"><Property Name="city" Type="Edm.String"/></ComplexType>
  <TypeDefinition Name="money" UnderlyingType="Edm.Decimal"/>
  <EntityType Name="entity">
    <Key><PropertyRef Name="id"/></Key><Property Name="id" Type="Edm.Guid" Nullable="false"/>
  </EntityType>
  <EntityType Name="invoice" BaseType="NAV.entity">
    <Property Name="postingDate" Type="Edm.Date"/>
    <NavigationProperty Name="salesInvoiceLines" Type="Collection(NAV.line)" ContainsTarget="true"/>
    <NavigationProperty Name="dimensionSetLines" Type="Collection(NAV.tag)" ContainsTarget="true"/>
  </EntityType>
  <EntityType Name="line" BaseType="NAV.entity">
    <Property Name="netAmount" Type="Edm.Decimal"/>
    <NavigationProperty Name="dimensionSetLines" Type="Collection(NAV.tag)" ContainsTarget="true"/>
  </EntityType>
  <EntityType Name="tag" BaseType="NAV.entity">
    <Property Name="code" Type="Edm.String"/>
  </EntityType>
  <EntityType Name="company" BaseType="NAV.entity">
    <Property Name="name" Type="Edm.String"/><Property Name="displayName" Type="Edm.String"/>
    <NavigationProperty Name="accounts" Type="Collection(NAV.account)" ContainsTarget="true"/>
  </EntityType>
  <EntityType Name="account" BaseType="Microsoft.NAV.entity">
    <Property Name="number" Type="Edm.String" MaxLength="20"/>
    <Property Name="address" Type="NAV.address"/><Property Name="picture" Type="Edm.Stream"/>
    <Property Name="tags" Type="Collection(Edm.String)"/><Property Name="share" Type="Edm.Double"/>
  </EntityType>
  <EntityType Name="period">
    <Property Name="startingDate" Type="Edm.Date"/>
    <Property Name="newFiscalYear" Type="Edm.Boolean"/>
  </EntityType>
  <EntityType Name="entry">
    <Property Name="entryNumber" Type="Edm.Int64"/><Property Name="postingDate" Type="Edm.Date"/>
    <Property Name="documentType" Type="NAV.kind"/><Property Name="creditAmount" Type="NAV.money"/>
    <Property Name="debitAmount" Type="Edm.Decimal" Scale="Variable"/>
    <Property Name="lastModifiedDateTime" Type="Edm.DateTimeOffset"/>
  </EntityType>
  <EntityContainer Name="default">
    <EntitySet Name="salesInvoices" EntityType="NAV.invoice"/>
    <EntitySet Name="salesInvoiceLines" EntityType="NAV.line"/>
    <EntitySet Name="companies" EntityType="NAV.company"/>
    <EntitySet Name="accountingPeriods" EntityType="NAV.period"/>
    <EntitySet Name="generalLedgerEntries" EntityType="Microsoft.NAV.entry"/>
  </EntityContainer>
</Schema></edmx:DataServices></edmx:Edmx>"""


def entry(number, day, amount="1", **more):
    return {"entryNumber": number, "postingDate": day, "debitAmount": Decimal(amount)} | more


class BusinessCentral:
    def __init__(self):
        self.sets = defaultdict(list)
        self.url = None
        self.link_key, self.relative_links = "@odata.nextLink", False
        self.numbers_as_strings = self.ignores_filters = False
        self.metadata, self.most_counted = METADATA, 10**9
        self.uncounted = 0  # rows that $count knows and no page holds

    def company(self, name, starts, entries):
        guid = f"00000000-0000-4000-8000-{len(self.sets['/companies']):012}"
        self.sets["/companies"].append({"id": guid, "name": name, "displayName": ""})
        periods = [{"startingDate": day, "newFiscalYear": True} for day in starts]
        periods += [{"startingDate": "2024-11-01", "newFiscalYear": False}]
        self.sets[f"/companies({guid})/accountingPeriods"] = periods
        self.sets[f"/companies({guid})/generalLedgerEntries"] = entries
        return f"/companies({guid})"

    def __call__(self, request):
        if request.path == "/token":
            granted = request.form["scope"] == "https://api.businesscentral.dynamics.com/.default"
            return {"access_token": "granted", "expires_in": 3599} if granted else Reply(b"", 400)
        if request.headers["Authorization"] != "Bearer granted":
            return Reply({"error": {"code": "Authentication_InvalidCredentials"}}, 401)
        if request.path == "/$metadata":
            return self.metadata
        if re.search(r"companies\([^/]*/\w+Lines", request.path):
            message = "You must specify an Id or a Document Id to get the lines."
            return Reply(
                {"error": {"code": "Application_DialogException", "message": message}}, 400
            )
        rows = self.sets[request.path.removesuffix("/$count")]
        if rows is None:
            return Reply({"error": {"code": "Internal_CompanyNotFound", "message": "Gone"}}, 404)
        if "$filter" in request.query and not self.ignores_filters:
            rows = [row for row in rows if passes(row, request.query["$filter"])]
        if request.path.endswith("/$count"):
            return f"\ufeff{len(rows) + self.uncounted}".encode()
        if "$count" in request.query:
            return {"@odata.count": min(len(rows) + self.uncounted, self.most_counted), "value": []}
        if order := request.query.get("$orderby"):
            rows = sorted(rows, key=lambda row: row[order.split()[0]], reverse="desc" in order)
        rows = [self.shown(row, request.query) for row in rows]
        return self.page(request, rows[: int(request.query.get("$top", len(rows)))])

    def shown(self, row, query):
        """With the selected fields and the expanded lists, of which it sends two rows at once."""
        chosen = query.get("$select", ",".join(row)).split(",")
        shown = {k: v for k, v in row.items() if k in chosen and not k.endswith("Lines")}
        if "$expand" in query:
            name, _, inner = query["$expand"].removesuffix(")").partition("($expand=")
            lines = [self.shown(r, {"$expand": inner} if inner else {}) for r in row.get(name, [])]
            shown[name] = lines[:2]
            if lines[2:]:
                self.sets[rest := f"/rest{len(self.sets)}"] = row[name][2:]
                link = f"{self.url}{rest}" + (f"?$expand={inner}" if inner else "")
                shown[f"{name}@odata.nextLink"] = link
        return shown

    def page(self, request, rows):
        # Pages are shorter than wished for, and the second is empty.
        token = int(request.query.get("$skiptoken", "0,x").partition(",")[0])
        start = max(token - 1, 0) * 2
        some = [] if token == 1 else rows[start : start + 2]
        if self.numbers_as_strings and "IEEE754Compatible=true" in request.headers["Accept"]:
            some = [
                {k: str(v) if type(v) in (int, Decimal) else v for k, v in r.items()} for r in some
            ]
        body = {"@odata.context": "$metadata", "value": [{"@odata.etag": "W/1"} | r for r in some]}
        if start + 2 < len(rows):
            options = (f"{k}={quote(v)}&" for k, v in request.query.items() if k in KEPT_OPTIONS)
            kept = "".join(options)
            link = f"{request.path}?{kept}aid=FIN&$skiptoken={token + 1}%2Cx"
            body[self.link_key] = link if self.relative_links else self.url + link
        return body


def passes(row, conditions):
    for field, operator, literal in map(str.split, conditions.split(" and ")):
        if not (row[field] >= literal if operator == "ge" else row[field] < literal):
            return False
    return True

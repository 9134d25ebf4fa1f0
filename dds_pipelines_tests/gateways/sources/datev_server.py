"""Plays DATEVconnect Accounting, with the habits that its documents and users describe."""

from base64 import b64encode
from collections import defaultdict
from datetime import datetime
from decimal import Decimal

from dds_pipelines_tests.sources.http.web_server import Reply

BASE = "/datev/api/accounting/v1"
LOGIN = {"kind": "basic", "username": "OFFICE\\books", "password": "pass-of-the-test"}
UNPAGED = ("account-postings", "cost-centers")
INCOMPLETE = {"error": "REW11041", "error_description": "A data path is not available."}


def midnight(day):
    return f"{day}T00:00:00+0{2 if '04' <= day[5:7] <= '10' else 1}:00"


def posting(number, day, account, amount, **more):
    side = "amount_debit" if Decimal(amount) >= 0 else "amount_credit"
    row = {"id": number, "date": midnight(day), "account_number": account}
    return row | {side: Decimal(amount).copy_abs(), "accounting_reason": "commercial_law"} | more


class Datev:
    def __init__(self):
        self.lists = defaultdict(list)
        self.faults = {}  # replies that take the place of a list, by the end of its path

    def client(self, guid, number, name):
        self.lists["/clients"].append({"id": guid, "number": number, "name": name})

    def year(self, guid, begin, end, postings=(), consultant=1001, **lists):
        number = next(c["number"] for c in self.lists["/clients"] if c.get("id") == guid)
        year = {"id": begin.replace("-", ""), "begin": midnight(begin), "end": midnight(end)}
        year |= {"consultant_number": consultant, "client_number": int(number), "account_length": 4}
        self.lists[f"/clients/{guid}/fiscal-years"].append(
            year | {"is_using_referencesystem": False}
        )
        path = f"/clients/{guid}/fiscal-years/{year['id']}"
        self.lists[f"{path}/account-postings"] = list(postings)
        self.lists[f"{path}/accounting-sums-and-balances"] = balances(postings)
        for name, rows in lists.items():
            self.lists[f"{path}/{name.replace('_', '-')}"] = rows
        return path

    def __call__(self, request):
        login = b64encode(f"{LOGIN['username']}:{LOGIN['password']}".encode()).decode()
        if request.headers["Authorization"] != f"Basic {login}":
            return Reply(b"", 401)
        if request.headers["Accept"] != "application/json":
            return b"<ArrayOfClient/>"
        path, query = request.path.removeprefix(BASE), request.query
        if fault := next((f for end, f in self.faults.items() if path.endswith(end)), None):
            return fault
        if path.endswith(UNPAGED) and {"top", "skip"} & set(query):
            return Reply({"error": "DCO10007", "error_description": "No paging here."}, 400)
        rows = [row for row in self.lists[path] if passes(row, query.get("filter"))]
        if query.get("expand") != "all":
            rows = [{k: v for k, v in r.items() if not isinstance(v, dict | list)} for r in rows]
        skip, top = int(query.get("skip", 0)), int(query.get("top", len(rows)))
        if not path.endswith(("accounts-receivable", "accounts-payable")):
            return rows[skip : skip + top]
        # Related open items stay together, so a page can hold more than `top`.
        items = {row["open_item_number"] for row in rows[skip : skip + top]}
        return [row for row in rows if row["open_item_number"] in items]


def passes(row, conditions):
    for condition in conditions.split(" and ") if conditions else ():
        field, operator, literal = condition.split()
        if field not in row:
            return False
        # A day without a time and an offset cannot be compared with DATEV's own.
        read = datetime.fromisoformat if field == "date" else int
        mine, given = read(row[field]), read(literal)
        if not {"ge": mine >= given, "le": mine <= given, "eq": mine == given}[operator]:
            return False
    return True


def balances(postings):
    sums = defaultdict(Decimal)
    for row in postings:
        sums[row["account_number"]] += row.get("amount_debit", 0) - row.get("amount_credit", 0)
    return [
        {"id": str(account), "account_number": account, "balance": abs(total)}
        | {"balance_debit_credit_identifier": "S" if total >= 0 else "H"}
        for account, total in sorted(sums.items())
    ]

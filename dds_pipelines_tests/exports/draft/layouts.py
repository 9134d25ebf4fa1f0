"""The shapes that portals give their downloads, each with values of our own.

A layout lists the file, and the rows that its export must hold: the variety, the interval's start
in Vienna, the value, and a flag if it has one. The date is 2 January 2023 unless it is given.
"""

from typing import NamedTuple


class Layout(NamedTuple):
    text: str
    rows: str
    unit: str | None = "kWh"
    interval: str | None = "15min"
    point: str = "m"


POINT = "AT0010000000000000001000000004711"

LAYOUTS = {
    "read at the end": Layout(
        "Messzeitpunkt;Verbrauch (kWh)\n02.01.2023 23:45;0,120\n03.01.2023 00:00;0,119\n",
        "Verbrauch 23:30 0.120; Verbrauch 23:45 0.119",
    ),
    "ends shown by 24:00, with flags": Layout(
        "Zeit;Bezug kWh;Qualität;\n02.01.2023 23:45;0,5;G;\n02.01.2023 24:00;0,6;E;\n",
        "Bezug 23:30 0.5 G; Bezug 23:45 0.6 E",
    ),
    "ends shown by the first and last row, in two columns": Layout(
        "Dados;\nCPE;PT1\n\nContador;Data;Hora;Ativa (kW);Estado\n"
        "0012;2023/01/02;12:00;3.5;Real\n0012;2023/01/03;00:00;4.5;Real\n",
        "Ativa 00:00 3.5 Real; Ativa 12:00 4.5 Real",
        "kW",
        "12h",
        "0012",
    ),
    "ends named in the header, point in the header": Layout(
        f"Ende Ablesezeitraum;Messintervall;Haus - {POINT} (1234567890) - Verbrauch [kWh]\n"
        "2023-01-02T10:15+01:00;QH;0,017\n2023-01-02T10:30+01:00;QH;0,015\n",
        "Verbrauch 10:00 0.017; Verbrauch 10:15 0.015",
        point=POINT,
    ),
    "ends, newest first, varieties in rows": Layout(
        "MPRN,Meter Serial Number,Read Value,Read Type,Read Date and End Time\n"
        "100,034,0.2,Import(kW),13-01-2023 01:00\n100,034,0.3,Export(kW),13-01-2023 01:00\n"
        "100,034,0.4,Import(kW),13-01-2023 00:30\n100,034,0.5,Export(kW),13-01-2023 00:30\n",
        "Export(kW) 01-13T00:00 0.5; Export(kW) 01-13T00:30 0.3; "
        "Import(kW) 01-13T00:00 0.4; Import(kW) 01-13T00:30 0.2",
        "kW",
        "30min",
        "100",
    ),
    "from and to, with columns of ids, units and flags": Layout(
        "sep=;\nAnlagennummer;Zählpunkt;Tarif;Beginn;Ende;Wert;Einheit;Messwert: VAL...gemessen\n"
        "123;AT1;;02.01.2023 00:00;02.01.2023 00:15;0,013;KWH;VAL\n"
        "123;AT1;;02.01.2023 00:15;02.01.2023 00:30;0,008;KWH;EST\n",
        "Wert 00:00 0.013 VAL; Wert 00:15 0.008 EST",
        point="AT1",
    ),
    "a date and two clocks, flags without a header, short rows": Layout(
        "Datum;Zeit von;Zeit bis;Verbrauch [kWh];;\n02.01.2023;23:15:00;23:30:00;0,1;errechnet;\n"
        "02.01.2023;23:30:00;23:45:00;0,2;;\n02.01.2023;23:45:00;00:00:00;;\n",
        "Verbrauch 23:15 0.1 errechnet; Verbrauch 23:30 0.2; Verbrauch 23:45",
    ),
    "a wide title, two dates and two clocks, dashes": Layout(
        "Zählpunkt;Kennzahl;Nummer;Export ab;Export bis;Export ab;Export bis\n"
        "AT9;1-1:1.9.0;;02.01.2023;03.01.2023;00:00;00:00\n"
        "Startdatum;Startuhrzeit;Enddatum;Enduhrzeit;Verbrauch (in kWh); Status\n"
        "02.01.2023;00:00;02.01.2023;00:15;0,054;Wahr\n02.01.2023;00:15;02.01.2023;00:30;-;Wahr\n"
        "02.01.2023;00:30;02.01.2023;00:45;0,06;Wahr\n",
        "Verbrauch 00:00 0.054 Wahr; Verbrauch 00:15  Wahr; Verbrauch 00:30 0.06 Wahr",
    ),
    "a range, and dates in the header": Layout(
        "Datum;Verbrauch (IME, 01.01.2023 - 29.01.2023) (Einheit kWh)\n"
        "02.01.2023 00:00 - 02.01.2023 01:00;0,07\n02.01.2023 01:00 - 02.01.2023 02:00;0,08\n",
        "Verbrauch 00:00 0.07; Verbrauch 01:00 0.08",
        interval="1h",
    ),
    "a range of prices, with words for no value": Layout(
        '"MTU (CET/CEST)","Price [EUR/MWh]"\n"02.01.2023 00:00 - 02.01.2023 01:00","-0.1"\n'
        '"02.01.2023 01:00 - 02.01.2023 02:00","n/e"\n',
        "Price 00:00 -0.1; Price 01:00",
        "EUR/MWh",
        "1h",
    ),
    "two tables side by side, below their unit": Layout(
        "Adresse;;;Adresse;;\nkWh;;;kWh;;\nDATE_FROM;DATE_TO;VALUE;DATE_FROM;DATE_TO;VALUE\n"
        "02.01.2023 00:00;02.01.2023 23:59;18,2;02.01.2023 00:00;02.01.2023 00:14;0,097\n"
        ";;;02.01.2023 00:15;02.01.2023 00:29;0,101\n;;;02.01.2023 00:30;02.01.2023 00:44;0,1\n",
        "VALUE 00:00 0.097; VALUE 00:15 0.101; VALUE 00:30 0.1",
    ),
    "daily totals among the rows, and flags for each column": Layout(
        "BeginDate;EndDate;In;Status;Out;Status;Unit\n"
        "2023-01-02 00:00;2023-01-03 00:00;72;a;9;a;kWh\n"
        "2023-01-02 00:00;2023-01-02 00:15;1;a;3;b;kWh\n"
        "2023-01-02 00:15;2023-01-02 00:30;2;c;4;d;kWh\n",
        "In 00:00 1 a; In 00:15 2 c; Out 00:00 3 b; Out 00:15 4 d",
    ),
    "a label below the header, registers in rows": Layout(
        "Zeitstempel;Obiscode;Wert (kWh);Zeitraum\nZählpunkt: AT3;;;\n"
        + "".join(
            f"02.01.2023 00:{minute};{code};0,{minute};01.01.2023 - 31.01.2023\n"
            for minute in ("00", "15")
            for code in ("1.8.0", "2.8.0")
        ),
        "1.8.0 00:00 0.00; 1.8.0 00:15 0.15; 2.8.0 00:00 0.00; 2.8.0 00:15 0.15",
    ),
    "rows of labels and units, and NaN": Layout(
        ",Inverter,Grid\n,3007654321,3007654322\nDD.MM.YYYY hh:mm:ss,[Wh],[Wh]\n"
        "02.01.2023 00:00:00,10805,NaN\n03.01.2023 00:00:00,NaN,NaN\n"
        "04.01.2023 00:00:00,10900,NaN\n",
        "Inverter 00:00 10805; Inverter 01-03T00:00; Inverter 01-04T00:00 10900",
        "Wh",
        "1d",
    ),
    "rows that only their unit tells apart": Layout(
        "Van datum;Van tijdstip;EAN;Register;Volume;Eenheid\n"
        + "".join(
            f'13-01-2023;{hour}:00:00;="0541";Afname;{value};{unit}\n'
            for hour in (10, 11)
            for value, unit in (("1,5", "kWh"), ("2,5", "MWh"))
        ),
        "Afname MWh 01-13T10:00 2.5; Afname MWh 01-13T11:00 2.5; "
        "Afname kWh 01-13T10:00 1.5; Afname kWh 01-13T11:00 1.5",
        "MWh",
        "1h",
        "0541",
    ),
    "month first, below details, with a total": Layout(
        "Name,Someone\nAccount,42\n\nStart Date/Time,Usage,Units\n"
        "01/13/2023 12:00 AM,0.56,kwh\n01/13/2023 12:15 AM,0.51,kwh\nTotal,1.07,\n",
        "Usage 01-13T00:00 0.56; Usage 01-13T00:15 0.51",
    ),
    "hours that are numbered up to 24": Layout(
        "Date,Hour,Demand MW\n2023-01-02,23,5.5\n2023-01-02,24,6.5\n",
        "Demand 22:00 5.5; Demand 23:00 6.5",
        "MW",
        "1h",
    ),
    "a local day in UTC, by its ends": Layout(
        "ts,kWh\n2023-01-01T23:30Z,1\n2023-01-02T00:00Z,2\n2023-01-02T23:00Z,3\n",
        "value 00:00 1; value 00:30 2; value 23:30 3",
        interval="30min",
    ),
    "meters that are only numbered": Layout(
        "Kunde;Tag;kWh\n7;02.01.2023;1\n8;02.01.2023;2\n7;03.01.2023;3\n8;03.01.2023;4\n",
        "value 00:00 1; value 01-03T00:00 3; value 00:00 2; value 01-03T00:00 4",
        interval="1d",
        point="7",
    ),
    "UTC by its header": Layout(
        "Date/time UTC,Energy Wh\n2023-01-02 00:00,30.70\n2023-01-02 00:10,33.70\n",
        "Energy 01:00 30.70; Energy 01:10 33.70",
        "Wh",
        "10min",
    ),
    "Unix time beside a local one": Layout(
        "ean;moment;moment-date;value;factor\n87;1672614000;2023-01-02 00:00:00;35;0.001\n"
        "87;1672614900;2023-01-02 00:15:00;36;0.001\n",
        "value 00:00 35; value 00:15 36",
        None,
        point="87",
    ),
    "a logger's irregular milliseconds": Layout(
        "ts,power W\n1672650000100,5\n1672650061700,6\n1672650070200,7\n",
        "power 10:00 5; power 10:01 6; power 10:01 7",
        "W",
        None,
    ),
    "years of two digits, and a remark below": Layout(
        "Datum;Zeit;Stand m3\n02.01.23;11:39;381,5\n05.01.23;16:55;389,0\n06.01.23;08:10;390,0\n"
        ";;\nMade in Cologne;;\n",
        "Stand 11:39 381.5; Stand 01-05T16:55 389.0; Stand 01-06T08:10 390.0",
        "m³",
        None,
    ),
    "months, and a decimal mark that another column settles": Layout(
        "Monat;Bezug kWh;Abgabe kWh\n01.2023;1.234;0,5\n02.2023;1.100;0,6\n",
        "Abgabe 01-01T00:00 0.5; Abgabe 02-01T00:00 0.6; "
        "Bezug 01-01T00:00 1234; Bezug 02-01T00:00 1100",
        interval="1mo",
    ),
    "packed dates, and readings that look like them": Layout(
        "day,reading kWh\n20230102,20230107\n20230103,20230131\n20230104,20230177\n",
        "reading 00:00 20230107; reading 01-03T00:00 20230131; reading 01-04T00:00 20230177",
        interval="1d",
    ),
}

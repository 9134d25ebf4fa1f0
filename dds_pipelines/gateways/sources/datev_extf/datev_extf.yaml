# The 125 columns of a posting batch in format version 13, in order. Older versions end sooner.
Umsatz (ohne Soll/Haben-Kz): decimal
Soll/Haben-Kennzeichen: text
WKZ Umsatz: text
Kurs: decimal
Basis-Umsatz: decimal
WKZ Basis-Umsatz: text
Konto: text
Gegenkonto (ohne BU-Schlüssel): text
BU-Schlüssel: text
Belegdatum: date
Belegfeld 1: text
Belegfeld 2: text
Skonto: decimal
Buchungstext: text
Postensperre: text
Diverse Adressnummer: text
Geschäftspartnerbank: text
Sachverhalt: text
Zinssperre: text
Beleglink: text
Beleginfo - Art 1: text
Beleginfo - Inhalt 1: text
Beleginfo - Art 2: text
Beleginfo - Inhalt 2: text
Beleginfo - Art 3: text
Beleginfo - Inhalt 3: text
Beleginfo - Art 4: text
Beleginfo - Inhalt 4: text
Beleginfo - Art 5: text
Beleginfo - Inhalt 5: text
Beleginfo - Art 6: text
Beleginfo - Inhalt 6: text
Beleginfo - Art 7: text
Beleginfo - Inhalt 7: text
Beleginfo - Art 8: text
Beleginfo - Inhalt 8: text
KOST1 - Kostenstelle: text
KOST2 - Kostenstelle: text
Kost-Menge: decimal
EU-Land u. UStID (Bestimmung): text
EU-Steuersatz (Bestimmung): decimal
Abw. Versteuerungsart: text
Sachverhalt L+L: text
Funktionsergänzung L+L: text
BU 49 Hauptfunktionstyp: text
BU 49 Hauptfunktionsnummer: text
BU 49 Funktionsergänzung: text
Zusatzinformation - Art 1: text
Zusatzinformation - Inhalt 1: text
Zusatzinformation - Art 2: text
Zusatzinformation - Inhalt 2: text
Zusatzinformation - Art 3: text
Zusatzinformation - Inhalt 3: text
Zusatzinformation - Art 4: text
Zusatzinformation - Inhalt 4: text
Zusatzinformation - Art 5: text
Zusatzinformation - Inhalt 5: text
Zusatzinformation - Art 6: text
Zusatzinformation - Inhalt 6: text
Zusatzinformation - Art 7: text
Zusatzinformation - Inhalt 7: text
Zusatzinformation - Art 8: text
Zusatzinformation - Inhalt 8: text
Zusatzinformation - Art 9: text
Zusatzinformation - Inhalt 9: text
Zusatzinformation - Art 10: text
Zusatzinformation - Inhalt 10: text
Zusatzinformation - Art 11: text
Zusatzinformation - Inhalt 11: text
Zusatzinformation - Art 12: text
Zusatzinformation - Inhalt 12: text
Zusatzinformation - Art 13: text
Zusatzinformation - Inhalt 13: text
Zusatzinformation - Art 14: text
Zusatzinformation - Inhalt 14: text
Zusatzinformation - Art 15: text
Zusatzinformation - Inhalt 15: text
Zusatzinformation - Art 16: text
Zusatzinformation - Inhalt 16: text
Zusatzinformation - Art 17: text
Zusatzinformation - Inhalt 17: text
Zusatzinformation - Art 18: text
Zusatzinformation - Inhalt 18: text
Zusatzinformation - Art 19: text
Zusatzinformation - Inhalt 19: text
Zusatzinformation - Art 20: text
Zusatzinformation - Inhalt 20: text
Stück: integer
Gewicht: decimal
Zahlweise: text
Forderungsart: text
Veranlagungsjahr: text
Zugeordnete Fälligkeit: date
Skontotyp: text
Auftragsnummer: text
Buchungstyp: text
USt-Schlüssel (Anzahlungen): text
EU-Land (Anzahlungen): text
Sachverhalt L+L (Anzahlungen): text
EU-Steuersatz (Anzahlungen): decimal
Erlöskonto (Anzahlungen): text
Herkunft-Kz: text
Buchungs GUID: text
KOST-Datum: date
SEPA-Mandatsreferenz: text
Skontosperre: text
Gesellschaftername: text
Beteiligtennummer: text
Identifikationsnummer: text
Zeichnernummer: text
Postensperre bis: date
Bezeichnung SoBil-Sachverhalt: text
Kennzeichen SoBil-Buchung: text
Festschreibung: text
Leistungsdatum: date
Datum Zuord. Steuerperiode: date
Fälligkeit: date
Generalumkehr (GU): text
Steuersatz: decimal
Land: text
Abrechnungsreferenz: text
BVV-Position: text
EU-Land u. UStID (Ursprung): text
EU-Steuersatz (Ursprung): decimal
Abw. Skontokonto: text

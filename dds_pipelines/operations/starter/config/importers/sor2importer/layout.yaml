# Only some of SOR2's headers are publicly known, so every file is `incomplete`: unlisted columns
# are kept as text, and a file with no key has the whole row as its key. Once you have a real
# delivery, `dds import layout Sor_complete.zip` drafts the complete layout.
description: The Danish register of health care organisations (SOR2).
timezone: Europe/Copenhagen
date_order: dmy
files:
  SOREntity.csv:
    table: SOR2SorEntity
    incomplete: true
    key: [SorId, FromDate]
    columns:
      SorId: {type: text, on_error: fail}
      SorType: {type: text}
      EntityName: {type: text}
      EntityTypeId: {type: text}
      EntityTypeName: {type: text}
      ParentSorId: {type: text}
      FromDate: {type: timestamp}   # business time; a timestamp, so that no time of day is lost
      ToDate: {type: timestamp}
      FirstFromDate: {type: timestamp}
      InstitutionOwnerSorId: {type: text}
      InstitutionOwnerEntityName: {type: text}
      InstitutionOwnerEntityTypeName: {type: text}
      InstitutionOwnerCvrNumberId: {type: text}
      HealthInstitutionSorId: {type: text}
      HealthInstitutionEntityName: {type: text}
      ShakId: {type: text}
      ProviderId: {type: text}
      PharmacyId: {type: text}
      PostalAddressStreetName: {type: text}
      PostalAddressPostCodeId: {type: text}
      PostalAddressDistrictName: {type: text}
      PostalAddressMunicipalityCode: {type: text}
      PostalAddressRegionCode: {type: text}
      PostalAddressCoordETRS89z32EMeasure: {type: decimal}
      PostalAddressCoordETRS89z32NMeasure: {type: decimal}
      VirtualAddressWebsite: {type: text}
      VirtualAddressEmailAddress: {type: text}
      VirtualAddressTelephoneNumber: {type: text}
      PrioritizedEntitySpeciality1Name: {type: text}
  SHAKSORMap.csv:
    table: SOR2SorShakMap
    incomplete: true
    columns:
      ShakId: {type: text}
      SorId: {type: text}
      SorEntityName: {type: text}
      IsDirectSorShakMapping: {type: boolean}
      FromDate: {type: timestamp}
      ToDate: {type: timestamp}
      UpdatedAt: {type: timestamp}
      ShakName: {type: text}
      ShakInstitutionTypeId: {type: text}
      ShakInstitutionTypeName: {type: text}
      ShakOwnerTypeId: {type: text}
      ShakOwnerTypeName: {type: text}
      ShakMainSpecialityId: {type: text}
      ShakMainSpecialityName: {type: text}
      ShakSpeciality1Id: {type: text}
      ShakSpeciality1Name: {type: text}
      ShakSpeciality2Id: {type: text}
      ShakSpeciality2Name: {type: text}
      ShakSpeciality3Id: {type: text}
      ShakSpeciality3Name: {type: text}
      ShakDateFrom: {type: timestamp}
      ShakDateTo: {type: timestamp}
  LocationsCodes.csv:
    table: SOR2EanLocationCode
    also_named: [LocationsCode.csv]
    incomplete: true
  LocationsCodeEDITypeMap.csv:
    table: SOR2EanLocationCodeEdiType
    incomplete: true
  EDITypes.csv:
    table: SOR2EdiTypes
    incomplete: true
  Geolocations.csv:
    table: SOR2GeoLocalisation
    incomplete: true
  SORClassifications.csv:
    table: SOR2SorClassifications
    incomplete: true
  SORReplacedEntities.csv:
    table: SOR2SorReplacedByEntities
    incomplete: true
